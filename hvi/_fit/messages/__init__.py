"""A fit of site effects: it ties the work at the sites and the population to a problem."""

"""All that lies above the sites, as a sum of terms: its density, its mode and its draws."""

"""Clusters of sites that pool their observations, as in HVI.jl.

The sites of a cluster count as one in their priors, entropy and penalty, and each in full in the
likelihood. So a site's terms are weighted by its share, 1 / (cluster_rep * the cluster's size),
and its likelihood by the inverse of that.
"""

import math
import numbers
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Integer
from numpy.typing import ArrayLike

from hvi._data.arrays import checked_groups, group_numbers
from hvi._data.batch import Batch
from hvi._data.site_data import SiteData
from hvi._errors import listing
from hvi._problem.model import Model

Clusters: TypeAlias = ArrayLike | str | None
Shares: TypeAlias = Float[np.ndarray, " site"]


def cluster_numbers(data: SiteData, clusters: Clusters) -> Integer[np.ndarray, " site"]:
    """Each site's cluster, counted from 0 without gaps. A site without a label is alone."""
    if clusters is None:
        labels = np.full(data.n_site, "")
    elif isinstance(clusters, str):
        if clusters not in data.groups:
            raise ValueError(
                f"clusters names {clusters!r}, and the data's groups are "
                f"{listing(data.groups) or 'none'}. Add it to SiteData(groups=...), or give a "
                "label for each site."
            )
        labels = data.groups[clusters]
    else:
        labels = checked_groups({"clusters": clusters}, data.n_site)["clusters"]
    return group_numbers(labels)


def has_clusters(clusters: Clusters, cluster_rep: float) -> bool:
    return clusters is not None or cluster_rep != 1


def shares_of(
    model: Model, data: SiteData | None, clusters: Clusters, cluster_rep: float
) -> Shares | None:
    """Each site's share of its cluster; None if no site has a cluster."""
    if not (isinstance(cluster_rep, numbers.Real) and 0 < float(cluster_rep) < math.inf):
        raise ValueError(f"cluster_rep must be a positive number, got {cluster_rep!r}.")
    if not has_clusters(clusters, cluster_rep):
        return None
    if data is None:
        raise ValueError(
            "clusters and cluster_rep need stored sites. Attach train_data, and leave out any "
            "simulator."
        )
    if model.guide.replaces_priors:
        raise ValueError(
            "clusters and cluster_rep weight the sites' priors, and site effects learn those. "
            "Let sites share an effect with SiteEffectsApproximation(groups=...), or use another "
            "approximation."
        )
    cluster = cluster_numbers(data, clusters)
    size = np.bincount(cluster)[cluster]
    return (1 / (cluster_rep * size)).astype(model.dtype)


def pooled(batch: Batch, shares: Shares) -> Batch:
    """With the likelihood at full weight, once the sites' weights have taken their `shares`."""
    return batch.tempered(1 / shares)

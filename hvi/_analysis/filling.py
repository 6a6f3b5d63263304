"""Filling the gaps of observed series."""

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._fit.solve import condition
from hvi._guide.approximations import has_site_effects
from hvi._jax.settings import own_settings
from hvi._predict.outputs import Wanted
from hvi._predict.predict import posterior_predictor
from hvi._predict.selection import NEW, observed_selection
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction, runnable
from hvi._types import Key


@own_settings()
def fill_gaps(
    key: Key,
    fit: Fit | HybridProblem,
    data: SiteData | None = None,
    n_sample_pred: int = 200,
    *,
    sites: str = NEW,
    gdevs: GDevs | None = None,
) -> Prediction:
    """Draw what was not observed, given what was. Sums over the result have honest intervals.

    Near an observation, a draw follows the model's error there. In a stream without learned
    errors, the gaps get the likelihood's noise alone.

    Args:
        key: An int seed or a JAX key.
        fit: A fit, or a fitted problem, with a posterior.
        data: Sites with observations, and drivers also in the gaps. None means the fitted ones.
        n_sample_pred: The number of draws.
        sites: Under site effects, "new" sites first get parameters from their observations, as by
            `condition`. "fitted" ones keep those of the fit.
        gdevs: Where the network and the process model run.

    Returns:
        A prediction of the observed streams. Its `y_rep` (draw, site, obs) is the observation where
        there is one, and elsewhere a draw.
    """
    prob = runnable(fit)
    if prob.state.stage != "posterior":
        raise ValueError("fill_gaps needs a posterior. Solve with hvi.HybridPosteriorSolver first.")
    if data is not None and sites == "new" and has_site_effects(prob.model.guide):
        prob = condition(key, prob, data, gdevs=gdevs, progress=False, sites=sites)
        data = None
        sites = NEW
    observed_selection(prob, data, sites)
    wanted = Wanted(prob.schema.streams, past=True, filled=True)
    predictor = posterior_predictor(
        key, prob, data, sites, None, n_sample_pred, wanted=wanted, noise=True, gdevs=gdevs
    )
    return predictor.labelled(predictor.whole())

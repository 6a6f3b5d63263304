"""The layouts of HVI.jl's structs that hvi reads.

HVI.jl changes them without changing its version. A field that is not listed here may change the
result, so it is refused.
"""

from collections.abc import Iterable

from hvi._errors import listing
from hvi.julia.jld2 import Struct

READABLE = (
    "hvi reads what HVI.jl saves from commit 948c892 (18 November 2025) to ffa019f (main) and "
    "a31ad10 (dev), and the random effects of 903407f and a29c034"
)
_FIELDS = {
    "HybridProblem": "θM f_batch g ϕg ϕq priors py transM transP cor_ends train_dataloader "
    "test_data n_covar n_site n_batch pbm_covars approx penalty_computer ranef",
    "RandomEffects": "parameters prior_Σ",
    "NormalScalingModelApplicator": "app μ σ range_scaled",  # noqa: RUF001
    "RangeScalingModelApplicator": "app offset width range_scaled",
    "MagnitudeModelApplicator": "app multiplier range_scaled",
    "StandardizingApplicator": "app mean sd",
    "VarianceFactorApplicator": "app n_mean",
    "SimpleChainsApplicator": "m",
    "LuxApplicator": "stateful_layer_test stateful_layer_train int_ϕ is_testmode",
    "FluxApplicator": "rebuild",
    "PartricFluxApplicator": "rebuild",
    "PBMSiteApplicator": "fθ intθ1 int_xPsite θFix",
    "PBMPopulationApplicator": "fθpop θFixm rep_fac intθ int_xP",
    "PBMPopulationGlobalApplicator": "fθpop θFix intθs intθg int_xP",
    "MeanScalingHVIApproximation": "scalingblocks_ends logσ2_ζM_bases idxs_par0 idxs_repblocks",  # noqa: RUF001
}


class LayoutError(ValueError):
    """A struct is laid out as in no commit that hvi reads. The message says how."""


def require_known(owner: str, found: Iterable[str], known: Iterable[str]) -> None:
    """Raise if `owner` has an entry that hvi would pass over."""
    if unknown := sorted(set(found).difference(known)):
        raise LayoutError(
            f"its {owner} has {listing(unknown)}, which hvi does not know and which may change "
            "the result"
        )


def require_known_fields(value: Struct) -> None:
    """The same for a struct of HVI.jl or HVIBridge.

    One that is not listed has no fields, and no type parameters that could stand for any.
    """
    name = value.type.short
    require_known(name, value.names(), _FIELDS.get(name, "").split())
    if name not in _FIELDS:
        require_known(name, map(str, value.type.parameters), ())

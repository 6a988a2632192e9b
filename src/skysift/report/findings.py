"""What a product says, in a sentence."""

from typing import Any

from skysift.report.pictures import has_model
from skysift.report.products import Product
from skysift.wording import some

_ORDER = ("scan", "ps-map", "detect", "multiscale", "ts-map", "fit")
_EXACT = "It takes the model as exact."


def findings(products: list[Product]) -> list[str]:
    """The most telling first."""
    ranked = sorted(products, key=lambda p: _ORDER.index(p.command) if p.command in _ORDER else len(_ORDER))
    said = [(product, text) for product in ranked if (text := _finding(product))]
    commands = [product.command for product, _ in said]
    named = [f"{p.name}: {text}" if commands.count(p.command) > 1 else text for p, text in said]
    return named or [_untested(ranked[0])]


def _chance(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _finding(product: Product) -> str | None:
    summary = product.summary
    if product.is_table:
        bound = (
            f"; a true model gives at most {_chance(summary['expected_false'])} on average"
            if "expected_false" in summary
            else ""
        )
        count = len(product.data)
        return (
            f"The search found {some(count, 'source') if count else 'no source'} that the model lacks{bound}."
        )
    if not summary:
        return None
    if summary.get("tested") == 0 or (product.command == "multiscale" and not summary["pixels"]):
        return "Every pixel is masked, so nothing was tested."
    if product.command == "scan":
        return _scan(summary)
    if product.command == "ps-map":
        return _ps_map(summary)
    if product.command == "multiscale":
        chance = f"a true model gives at most {_chance(summary['tested'] * summary['alpha'])} on average"
        kept = some(summary["kept"], "coefficient")
        return f"The multiscale test kept {kept} as structure; {chance}. {_EXACT}"
    if product.command == "ts-map":
        return (
            f"The TS map peaks at {summary['peak']['ts']:,.1f}, and is above 25 in "
            f"{some(summary['above_25'], 'pixel')}."
        )
    if product.command == "fit":
        outcome = "converged" if summary["converged"] else "did not converge"
        return (
            f"The fit of {some(len(summary['free']), 'parameter')} to {some(summary['pixels'], 'pixel')} "
            f"{outcome}."
        )
    return None


def _scan(summary: dict[str, Any]) -> str:
    tests = some(summary["tested"], "aperture" if summary.get("radius") else "pixel")
    cut = f"p < {summary['p_cut']:.2g}"
    if summary.get("model_taken_as") == "uncertain":
        cut += ", allowing for its uncertainty"
    if not summary["rejected"]:
        but = ", but the totals of counts and model differ grossly" if summary.get("warnings") else ""
        return f"None of {tests} rejects the model at {cut}{but}."
    if "expected_false" in summary:
        chance = f"about {_chance(summary['expected_false'])}"
    else:
        chance = f"at most {_chance(2 * summary['p_cut'] * summary['tested'])}"
    return (
        f"The counts reject the model in {summary['rejected']:,} of {tests} at {cut} ({summary['excess']:,} "
        f"in excess, {summary['deficit']:,} in deficit), where chance gives {chance} on average."
    )


def _ps_map(summary: dict[str, Any]) -> str:
    return (
        f"The PS map rejects the model in {summary['rejected']:,} of {some(summary['tested'], 'pixel')} at "
        f"p < {summary['p_cut']:.2g} ({summary['excess']:,} in excess, {summary['deficit']:,} in deficit), "
        f"where chance gives about {_chance(summary['p_cut'] * summary['tested'])} at most. {_EXACT}"
    )


def _untested(product: Product) -> str:
    if not product.is_cube:
        return (
            f"{product.name} holds {', '.join(map(str, product.data.data_vars))}, and no summary of a test."
        )
    step = (
        "`skysift scan` tests its model"
        if has_model(product.data)
        else "`skysift background` gives it a model"
    )
    return f"{product.name} is a cube that has not been tested here: {step}."

"""Every kernel compiles for real cards, and fits them."""

import pkgutil
from collections import Counter
from importlib import import_module

import pytest

import mlic_fast.kernels.triton as package
from mlic_fast.kernels.triton.launch import Kernel
from tests.kernels.triton.compiler import compile_for

SWEEP, FAULTS = "tests.kernels.triton.sweep:", "tests.kernels.triton.faults:"
SHARED_MEMORY = {
    75: 64 * 1024,
    80: 99 * 1024,
    90: 99 * 1024,
}  # the least of any such card, or later

# The product of what each kernel's forms may differ in. There are 3 dtypes, and TF32 is a fourth
# where the card has it. Targets have 4 dtypes, or 5 beside half precision. Features and weights
# make 5 pairs of dtypes, of which 3 may use TF32.
FORMS = {
    "_loss": (4 + 5 + 5) * 2,  # aligned or not
    "_add_sums": 1,
    "_rescale": 2 * 2,  # float16 recomputes its gradient instead
    "_aggregate": 3 * 2,
    "_attend": 3 * 2,
    "_backward_rows": 3 * 2,
    "_backward_columns": 3 * 2,
    "_merge_softmax": 3,
    "_merge_sums": 3,
    "_add_parts": 3 * 2,  # tiles
    "_expand": 3,
    "_expand_backward": 3,
    "_linear": 4 * 2,  # tiles
    "_grad_x": 4,
    "_grad_parameters": 4,
    "_peaks": (5 + 3) * 2 * 2,  # tiles, and aligned or not
    "_merge_peaks": 3,
    "_gather_features": 5 * 2,
    "_sort_labels": 1,
    "_gather_weights": 5 * 2,
    "_count_links": 4,  # dtypes of the counts
    "_list_links": 4,
    "_weigh_links": 1,
}
WITHOUT_TF32 = {"_linear": 3 * 2, "_grad_x": 3, "_grad_parameters": 3, "_peaks": 5 * 2 * 2}


def complaints(form, arch):
    """What is wrong with a compiled form."""

    def uses(*parts):
        return any(all(part in name for part in parts) for name in form["instructions"])

    half = form["dtypes"][0] in ("float16", "bfloat16")
    tf32 = form["constants"].get("TF32")
    checks = {
        "spills": arch >= 80 and form["stack"] > 0,
        "too much shared memory": form["shared"] > SHARED_MEMORY[arch],
        "TF32 against torch's setting": uses("mma", "tf32") != bool(tf32),
        "no tensor cores": arch >= 80 and tf32 is not None and half and not uses("mma."),
        "no vector loads": form["aligned"]
        and not (uses("ld.global.v") or form["widest_copy"] >= 8),
        "float atomics": any(uses(op, ".f") for op in ("atom.", "red.global")),
        "inexact division": form["kernel"].endswith("_links") and not uses("div.rn.f64"),
    }
    return [complaint for complaint, applies in checks.items() if applies]


def assert_sound(forms, arch):
    assert [
        (form["kernel"], form["dtypes"], c) for form in forms for c in complaints(form, arch)
    ] == []


def test_the_table_of_forms_names_every_kernel():
    files = [file.name for file in pkgutil.iter_modules(package.__path__)]
    modules = [import_module(f"{package.__name__}.{file}") for file in files]
    values = [value for module in modules for value in vars(module).values()]
    assert {value.name for value in values if isinstance(value, Kernel)} == set(FORMS)


def test_one_form_of_each_kernel_on_hopper():
    forms = compile_for(90, SWEEP + "one_of_each")
    assert {form["kernel"] for form in forms} == set(FORMS)
    assert_sound(forms, 90)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 80, 90])
def test_every_form(arch):
    forms = compile_for(arch, SWEEP + "every_form")
    assert_sound(forms, arch)
    # More would mean that Triton specialises on a size or an address that was not meant to.
    expected = FORMS if arch >= 80 else FORMS | WITHOUT_TF32
    assert Counter(form["kernel"] for form in forms) == expected


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("too_few_registers", "spills"),
        pytest.param("default_precision", "TF32 against torch's setting", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_caught(fault, complaint):
    assert complaint in complaints(compile_for(90, FAULTS + fault)[0], 90)

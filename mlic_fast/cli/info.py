"""``mlic-fast info``."""

from mlic_fast.cli import console
from mlic_fast.cli.options import AsJson

_WITHOUT_KERNELS = (
    "Without the cpu back end everything still works, but a CPU is slower in two places. The ops "
    "run in plain PyTorch, and the default backbone runs in float32, on torch or ONNX Runtime, "
    "which takes several times as long as the fused transformer."
)


def info(
    as_json: AsJson = False,
) -> None:
    """Show the versions, the device, and which back ends can run here."""
    import platform

    import torch

    import mlic_fast
    from mlic_fast.inference.devices import default_device
    from mlic_fast.kernels import backend_report, transformer

    backends = backend_report()
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    facts = {
        "version": mlic_fast.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "device": default_device().type,
        "gpus": gpus,
        "fused": transformer.variant() if backends["cpu"]["usable"] else None,
    }
    if as_json:
        console.print_json(facts | {"backends": backends})
        return
    named = ", ".join(gpus) or "none"
    console.result("mlic_fast {version}, torch {torch}, Python {python}".format(**facts))
    console.result("Device: {device}. Threads: {threads}. ".format(**facts) + f"GPUs: {named}.")
    console.result(f"The fused transformer's instructions: {facts['fused'] or 'none'}.\n")
    words = {True: "yes", False: "no"}
    rows = [(n, words[s["built"]], words[s["usable"]], s["detail"]) for n, s in backends.items()]
    console.table(["back end", "built", "usable", "detail"], rows)
    if not backends["cpu"]["usable"]:
        console.result(f"\n{_WITHOUT_KERNELS}")

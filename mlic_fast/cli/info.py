"""``mlic-fast info``."""

from mlic_fast.cli import console
from mlic_fast.cli.options import AsJson


def info(
    as_json: AsJson = False,
) -> None:
    """Show the versions, and which back ends can run here."""
    import platform

    import torch

    import mlic_fast
    from mlic_fast.kernels import backend_report, transformer

    backends = backend_report()
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    facts = {
        "version": mlic_fast.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "gpus": gpus,
        "fused": transformer.variant() if backends["cpu"]["usable"] else None,
    }
    if as_json:
        console.print_json(facts | {"backends": backends})
        return
    console.result("mlic_fast {version}, torch {torch}, Python {python}".format(**facts))
    console.result(f"Threads: {facts['threads']}. GPUs: {', '.join(gpus) or 'none'}.")
    console.result(f"The fused transformer's instructions: {facts['fused'] or 'none'}.\n")
    words = {True: "yes", False: "no"}
    rows = [(n, words[s["built"]], words[s["usable"]], s["detail"]) for n, s in backends.items()]
    console.table(["back end", "built", "usable", "detail"], rows)

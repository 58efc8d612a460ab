"""`inferry pull`, `list` and `rm`."""

from collections.abc import Sequence

import click

from inferry.core.errors import printable
from inferry.core.units import show_size


@click.command()
@click.argument(
    "names", nargs=-1, required=True, help="Each as org/name, with @revision or :Q4_K_M."
)
def pull(names: Sequence[str]) -> None:
    """Download models from the Hugging Face hub."""
    from inferry.tasks.downloads import fetch

    for name in names:
        facts = fetch(name)
        print(printable(f"{name} is here: {show_size(int(facts.get('file_bytes', 0)))}."))


@click.command("list")
def list_models() -> None:
    """List the models that have been downloaded."""
    from inferry.engine import weight_cache
    from inferry.tasks.downloads import cached_models

    rows = [("NAME", "CAN", "SIZE", "PACKED", "REVISION")]
    for name, path, facts in cached_models():
        packed = sum(file.stat().st_size for file in weight_cache.files_of(path))
        sizes = show_size(int(facts["file_bytes"])), show_size(packed) if packed else "-"
        rows.append((printable(name), str(facts["action"]), *sizes, str(facts["revision"])[:8]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@click.command("rm")
@click.argument(
    "names", nargs=-1, required=True, help="Each as org/name, with @revision or :Q4_K_M."
)
def remove_models(names: Sequence[str]) -> None:
    """Delete downloaded models, and their packed weights."""
    from inferry.engine import weight_cache
    from inferry.tasks.downloads import remove

    for name in names:
        checkpoints, freed = remove(name)
        for file in (file for path in checkpoints for file in weight_cache.files_of(path)):
            freed += file.stat().st_size
            file.unlink()
        print(printable(f"Removed {name}, which frees {show_size(freed)}."))

"""The command line's entry point: process-wide settings, and mistakes as one message."""

import os
import sys
import warnings
from pathlib import Path

import jax
import typer

from lcattn.cli.generate import generate
from lcattn.cli.inspect import inspect
from lcattn.generation.memory import FULL_MEMORY_FRACTION, MEMORY_FRACTION_VARIABLES

app = typer.Typer(
    help="Long-context attention for JAX on GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate)
app.command()(inspect)


def main() -> None:
    _configure_process()
    try:
        app(prog_name="lcattn")
    except (ValueError, NotImplementedError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, FloatingPointError) else 2)


def _configure_process() -> None:
    """Takes nearly the whole card and keeps compiled programs, unless the user has chosen."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not any(name in os.environ for name in MEMORY_FRACTION_VARIABLES):
        os.environ[MEMORY_FRACTION_VARIABLES[0]] = str(FULL_MEMORY_FRACTION)
    if jax.config.jax_compilation_cache_dir is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(root / "lcattn" / "jax"))

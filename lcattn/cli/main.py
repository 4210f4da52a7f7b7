"""The command line's entry point: process-wide settings, and mistakes as one message."""

import contextlib
import gc
import io
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import jax
import typer

from lcattn.cli import analyze, batch, cache, check, convert, evaluate, generate, inspect, serve
from lcattn.cli.options import with_groups
from lcattn.engine.memory.card_memory import (
    FRACTION_VARIABLES,
    fraction_to_take,
    fractions_of_cards,
)
from lcattn.engine.runner import program_cache
from lcattn.engine.runner.programs import ASYNC_DISPATCH_VARIABLE
from lcattn.files import cache_folder

app = typer.Typer(
    help="Long-context attention for JAX on GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    generate.generate,
    generate.chat,
    batch.batch,
    serve.serve,
    inspect.inspect,
    check.check,
    convert.convert,
    cache.cache,
    analyze.analyze,
    analyze.calibrate,
):
    app.command()(with_groups(command))
evaluations = typer.Typer(help="Compare attention settings on one model.", no_args_is_help=True)
for evaluation in (evaluate.perplexity, evaluate.needle, evaluate.ruler):
    evaluations.command()(with_groups(evaluation))
app.add_typer(evaluations, name="eval")


def main() -> None:
    _configure_process()
    try:
        app(prog_name="lcattn")
    except Exception as error:
        status = _report(error)
        if jax.distributed.is_initialized():  # An orderly exit would wait for the other processes.
            sys.stdout.flush()
            os._exit(status)
        sys.exit(status)


def _report(error: Exception) -> int:
    """Returns the exit status, which is 2 for a mistake of the user's."""
    from_xla = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
    if from_xla and jax.distributed.is_initialized():
        print(f"error: {error}\nIf a process was lost, run the job again.", file=sys.stderr)
        return 1
    if isinstance(error, ValueError | NotImplementedError | OSError | FloatingPointError):
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    traceback.print_exception(error)
    return 1


def _configure_process() -> None:
    """Takes nearly the whole card and keeps compiled programs, unless the user has chosen."""
    gc.freeze()  # Collecting among the imported modules costs half a second, mostly at exit.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not any(name in os.environ for name in FRACTION_VARIABLES):
        os.environ[FRACTION_VARIABLES[0]] = str(fraction_to_take())
    if len(fractions_of_cards()) == 1:  # It has not been tried on several.
        os.environ.setdefault(ASYNC_DISPATCH_VARIABLE, "1")
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    folder = jax.config.jax_compilation_cache_dir
    if folder and "://" not in folder and jax.config.jax_enable_compilation_cache:
        program_cache.use_folder(Path(folder) / "programs")
        _replace_damaged_programs(Path(folder))


def _replace_damaged_programs(folder: Path) -> None:
    """JAX warns of a file that it cannot read, by its program, and never overwrites it."""
    show = warnings.showwarning

    def delete_and_show(message: Any, *arguments: Any, **options: Any) -> None:
        if match := re.match(
            r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
        ):
            for path in folder.glob(f"{match[1]}-*"):
                with contextlib.suppress(OSError):
                    path.unlink()
        show(message, *arguments, **options)

    warnings.showwarning = delete_and_show

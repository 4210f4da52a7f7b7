"""`lcattn eval perplexity`, `lcattn eval needle` and `lcattn eval ruler`."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lcattn.analysis import evaluation, report, ruler_tasks
from lcattn.analysis.haystack import Haystack
from lcattn.analysis.ruler import Evaluation, Setting, Workload, run
from lcattn.attn.patterns import Dense, load_patterns
from lcattn.checks import real_number, whole_number
from lcattn.cli import options
from lcattn.engine.engine import Engine
from lcattn.engine.scheduler.policy import Policy
from lcattn.files import check_writable, read_text

_Output = Annotated[Path, Option(help="A folder for the JSON and the plot.")]
_Lengths = Annotated[str, Option(help="Prompt lengths in tokens.")]
_Text = Annotated[
    Path | None, Option(help="The text to hide keys in; by default, plain sentences.")
]


@dataclasses.dataclass(frozen=True)
class Settings:
    attention: Annotated[
        list[str] | None,
        Option(
            help=f"A setting to compare; repeatable. {options.PATTERNS_HELP} Add "
            "+dual-chunk:CHUNK,LOCAL for dual chunk in this setting alone."
        ),
    ] = None
    patterns: Annotated[
        list[Path] | None, Option(help="A per-head pattern file to compare; repeatable.")
    ] = None

    def engines(self, model: options.Model) -> dict[str, Engine]:
        """An engine for each setting. None refuses a length, since failing is a result here."""
        checkpoint, chosen = model.open().as_stored(progress=True), dict[str, tuple[Any, str]]()
        for name in self.attention or ([] if self.patterns else ["auto"]):
            pattern, has_chunks, chunks = name.partition("dual-chunk:")
            pattern = pattern.removesuffix("+") or "dense"
            chosen[name] = (
                options.named_pattern(pattern),
                chunks if has_chunks else model.dual_chunk,
            )
        for path in self.patterns or []:
            chosen[str(path)] = (load_patterns(path), model.dual_chunk)
        config, engines = model.config_of(checkpoint), {}
        for name, choice in chosen.items():
            policy = dataclasses.replace(
                Policy.choose(config, *choice, checkpoint), any_length=True
            )
            engines[name] = Engine(checkpoint, model.options(), policy)
        return engines


def perplexity(
    *,
    text_file: Annotated[Path, Option(help="The text to score.")],
    output: _Output,
    length: Annotated[int | None, Option(help="Score only this many tokens.")] = None,
    band: Annotated[
        int | None, Option(help="The tokens in a point of the plot; by default, a sixteenth.")
    ] = None,
    allow_special_tokens: options.AllowSpecialTokens = False,
    settings: Settings,
    model: options.Model,
) -> None:
    """Measure perplexity by position."""
    engines = _start(settings, model, output / "perplexity.json")
    first = next(iter(engines.values()))
    tokens = options.document_tokens(first.processor.prompts, text_file, allow_special_tokens)
    length = max(len(tokens), 2) if length is None else whole_number("--length", length, 2)
    if len(tokens) < length:
        raise ValueError(
            f"{text_file} has {len(tokens):,} of the {length:,} tokens to score; give a longer text"
        )
    band = max(length // 16, 2) if band is None else whole_number("--band", band, 1)
    print(f"Scoring {length:,} of {len(tokens):,} tokens", file=sys.stderr)
    results = evaluation.perplexity(engines, tokens[:length], band)
    rows = [[x["name"], f"{x['perplexity']:.3f}"] for x in results["settings"]]
    print(report.as_text([["setting", "perplexity"], *rows]))
    _save(
        "perplexity",
        results | {"trained_length": first.config.policy.trained_length},
        model,
        output,
    )


def needle(
    *,
    output: _Output,
    lengths: _Lengths = "1024,2048,4096",
    depths: Annotated[str, Option(help="The needle's places, from 0 to 1.")] = "0,0.25,0.5,0.75,1",
    trials: Annotated[int, Option(help="Keys for each length and depth.")] = 1,
    seed: Annotated[int, Option(help="Fixes the keys and the default text.")] = 0,
    text_file: _Text = None,
    settings: Settings,
    model: options.Model,
) -> None:
    """Hide a six-digit key in a long text, and ask for it."""
    sizes = [whole_number("--lengths", n, 1) for n in _numbers("--lengths", lengths, int)]
    places = [
        real_number("--depths", x, above=None, at_most=1)
        for x in _numbers("--depths", depths, float)
    ]
    trials = whole_number("--trials", trials, 1)
    engines = _start(settings, model, output / "needle.json")
    haystack = _haystack(engines, text_file, max(sizes), seed)
    results = evaluation.needle(engines, haystack, sizes, places, trials)
    rows = [
        [x["name"], *(f"{sum(row)}/{len(row) * trials}" for row in x["found"])]
        for x in results["settings"]
    ]
    print(report.as_text([["setting", *(f"{n:,}" for n in sizes)], *rows]))
    _save("needle", results | {"seed": seed}, model, output)


def ruler(
    *,
    output: _Output,
    lengths: _Lengths = "1024,2048,4096",
    tasks: Annotated[
        str, Option(help=f"The tasks to run. {', '.join(ruler_tasks.MANY_QUESTIONS)} are harder.")
    ] = ",".join(ruler_tasks.ONE_QUESTION),
    trials: Annotated[int, Option(help="Documents for each task and length.")] = 4,
    questions: Annotated[int, Option(help="Questions on each document of a harder task.")] = 48,
    seed: Annotated[int, Option(help="Fixes the tasks and the default text.")] = 0,
    text_file: _Text = None,
    settings: Settings,
    model: options.Model,
) -> None:
    """Compare settings with dense attention on retrieval, with their density and time."""
    names = [name.strip() for name in tasks.split(",")]
    work = Workload.checked(names, _numbers("--lengths", lengths, int), trials, questions)
    engines = _start(settings, model, output / "ruler.json")
    if not any(x.config.policy.pattern == Dense() for x in engines.values()):
        engines |= Settings(attention=["dense"]).engines(model)
    haystack = _haystack(engines, text_file, max(work.lengths), seed)
    loaded = evaluation.loaded(engines, max(work.lengths))
    results = run((Setting(name, x, x.config.policy) for name, x in loaded), haystack, work)
    print(found := Evaluation({"model": model.model} | results))
    found.save(output)


def _haystack(engines: dict[str, Engine], path: Path | None, longest: int, seed: int) -> Haystack:
    for engine in engines.values():
        engine.planner.check_fits(longest)
    text = None if path is None else read_text(path)
    return Haystack(engine.processor.prompts, text, longest, seed)


def _start(settings: Settings, model: options.Model, path: Path) -> dict[str, Engine]:
    report.plots()
    check_writable(path)
    return settings.engines(model)


def _numbers[T](flag: str, text: str, kind: Callable[[str], T]) -> list[T]:
    try:
        return [kind(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} {text} must be numbers with commas between them") from None


def _save(name: str, results: dict[str, Any], model: options.Model, folder: Path) -> None:
    report.write(folder, name, results := {"model": model.model} | results)
    report.save_plot(getattr(report.plots(), name)(results), folder / f"{name}.png")

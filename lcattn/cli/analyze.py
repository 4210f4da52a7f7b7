"""`lcattn analyze` and `lcattn calibrate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lcattn.analysis import calibration, layers, recall, report
from lcattn.checks import real_number, whole_number
from lcattn.cli import options
from lcattn.engine.engine import Engine
from lcattn.files import check_writable, read_text

_DEFAULT_CALIBRATION_LENGTH = 32768
_MIN_CALIBRATION_LENGTH = 256


def analyze(
    *,
    prompt_file: Annotated[Path, Option(help="A text file, read with no chat template.")],
    output: Annotated[Path, Option(help="A folder for analysis.json and the plots.")],
    head: Annotated[
        list[str] | None, Option(help="LAYER,HEAD to picture beside the worst one; repeatable.")
    ] = None,
    model: options.Model,
    attention: options.Attention,
) -> None:
    """Measure what a pattern keeps and saves, in every layer and head."""
    report.plots()
    engine = Engine(model.model, model.options(pattern=attention.pattern()))
    pattern = recall.chosen(engine, None if attention.attention == "auto" else attention.attention)
    heads = [_head(text, engine) for text in head or []]
    prompt = engine.processor.prompts.plain(read_text(prompt_file))
    layers.check(engine, len(prompt))
    check_writable(output / "analysis.json")
    engine.load_weights()
    analysis = recall.analyze(engine, prompt, pattern)
    print(analysis)
    analysis.save(output)
    for layer, number in heads:
        picture = analysis.plot_attention(layer, number)
        report.save_plot(picture, output / f"attention-{layer}-{number}.png")


def calibrate(
    *,
    text_file: Annotated[Path, Option(help="Text like your prompts, and twice as long.")],
    output: Annotated[Path, Option(help="The pattern file to write.")],
    target: Annotated[
        float, Option("--recall", help="The share of its attention that each head must keep.")
    ] = 0.95,
    length: Annotated[
        int | None,
        Option(help="The tokens to calibrate on; by default half of the text, up to 32,768."),
    ] = None,
    allow_special_tokens: options.AllowSpecialTokens = False,
    model: options.Model,
) -> None:
    """Find each head's cheapest vertical-slash budget, and test it on the text that follows."""
    target = real_number("--recall", target, at_most=1)
    engine = Engine(model.model, model.options(pattern="dense"))
    tokens = options.document_tokens(engine.processor.prompts, text_file, allow_special_tokens)
    if length is None:
        most = engine.config.max_model_len or min(
            engine.config.policy.max_length, _DEFAULT_CALIBRATION_LENGTH
        )
        length = max(min(len(tokens) // 2, most), _MIN_CALIBRATION_LENGTH)
    length = whole_number("--length", length, _MIN_CALIBRATION_LENGTH)
    if len(tokens) < 2 * length:
        raise ValueError(
            f"{text_file} has {len(tokens):,} tokens, but calibrating on {length:,} and testing on "
            f"as many takes {2 * length:,}; give a longer text"
        )
    layers.check(engine, length)
    if output.exists():
        raise ValueError(f"{output} already exists, and is never overwritten; name a new file")
    check_writable(output)
    # The second part starts as a prompt does, with any BOS token.
    start = engine.processor.prompts.tokenizer("calibration").encode("")[:1]
    unseen = engine.processor.prompts.plain([*start, *tokens[length : 2 * length - len(start)]])
    print(f"Using the first {2 * length:,} of {len(tokens):,} tokens", file=sys.stderr)
    engine.load_weights()
    patterns = calibration.calibrate(engine, tokens[:length], target)
    patterns.save(output)
    analysis = recall.analyze(engine, unseen, patterns)
    print(
        f"On {length:,} unseen tokens: mean recall {analysis.recall.mean():.3f}, lowest head "
        f"{analysis.recall.min():.3f}, density {analysis.density.mean():.3f}"
    )


def _head(text: str, engine: Engine) -> tuple[int, int]:
    config, (layer, _, head) = engine.config.policy.config, text.partition(",")
    if not (layer.strip().isdecimal() and head.strip().isdecimal()):
        raise ValueError(f"--head {text} must be LAYER,HEAD, as in 3,0")
    return (
        layers.check_layer("--head's layer", int(layer), layers.attending(engine)),
        whole_number("--head's head", int(head), 0, config.num_q_heads - 1),
    )

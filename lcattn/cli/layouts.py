"""The layouts that `lcattn inspect --devices` compares."""

import dataclasses
from typing import Any

from lcattn.engine.config import EngineConfig
from lcattn.engine.layout import Layout, layouts_of
from lcattn.engine.memory import prediction, traffic

type Row = dict[str, Any]


def compare(
    engine: EngineConfig, num_devices: int, per_host: int, length: int, budget: int
) -> list[Row]:
    """Every layout of that many devices. Of those that fit, one is recommended."""
    rows, fastest = [], next(prediction.plans(engine, length))
    for layout in layouts_of(engine.policy.config, num_devices):
        shards = layout.shards(engine.policy.config, length=engine.max_model_len)
        config, size = dataclasses.replace(engine, shards=shards), shards.num_devices
        fitting = prediction.fit(config, length, budget)
        plan = fitting or list(prediction.plans(config, length))[-1]
        row = {
            "fits": fitting is not None,
            "peak_bytes": plan.peak_bytes,
            "prefill_step": plan.prefill_step,
            "prefill_step_bytes": traffic.prefill_bytes(config.shards, plan.prefill_step),
            "decode_token_bytes": traffic.decode_bytes(config.shards),
            "stage_spans_hosts": size > 1 and num_devices > per_host and per_host % size != 0,
            "recommended": False,
        }
        rows.append(layout._asdict() | row)

    def drawbacks(row: Row) -> tuple[float, ...]:
        shortening = fastest.prefill_step // row["prefill_step"]
        sent = row["prefill_step_bytes"] / row["prefill_step"]
        copies, stages = row["data_parallel"], row["pipeline_parallel"]
        return row["stage_spans_hosts"], shortening, -copies, stages, sent

    if best := min((row for row in rows if row["fits"]), key=drawbacks, default=None):
        best["recommended"] = True
    return rows


def as_table(rows: list[Row]) -> str:
    names = [name.removesuffix("_parallel").title() for name in Layout._fields]
    lines = [(*names, "Peak", "Step", "Sent a step", "Sent a token", "")]
    for row in rows:
        verdict = "spans hosts" if row["stage_spans_hosts"] else ""
        verdict = (
            "recommended" if row["recommended"] else verdict if row["fits"] else "does not fit"
        )
        lines.append(
            (
                *(str(row[name]) for name in Layout._fields),
                prediction.gib(row["peak_bytes"]),
                f"{row['prefill_step']:,}",
                prediction.gib(row["prefill_step_bytes"]),
                f"{row['decode_token_bytes'] / 2**10:,.0f} KiB",
                verdict,
            )
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in lines]
    best = next((row for row in rows if row["recommended"]), None)
    if best is None:
        return "\n".join([*table, "None fits; use more devices, or a lower --max-model-len."])
    flags = (f"--{x.replace('_', '-')} {best[x]}" for x in Layout._fields if best[x] > 1)
    return "\n".join([*table, f"Use {' '.join(flags) or 'one device'}."])

"""The job of `lcattn batch`, as a script to adapt.

Usage: python scripts/batch_generate.py IN OUT [MODEL]
"""

import sys

import lcattn

if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    requests, results, *model = sys.argv[1:]
    try:
        summary = lcattn.run_batch(
            requests,
            results,
            model=model[0] if model else "HuggingFaceTB/SmolLM2-135M-Instruct",
            params=lcattn.SamplingParams(max_tokens=128, temperature=0),
            # Any argument of `lcattn.LLM` goes here, such as pattern=lcattn.Adaptive().
            deterministic=True,
        )
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(summary)
    sys.exit(1 if summary.failed else 0)

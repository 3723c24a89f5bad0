"""`make gpu-report`: checks and timings on this machine's cards, written up as one page. See docs/performance.md."""

from pathlib import Path

ROOT = Path(__file__).parents[2]

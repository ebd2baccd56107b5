"""NASA's public-domain portrait of Eileen Collins (see CREDIT.txt), whole and as an aligned 256 px crop."""

from pathlib import Path

PORTRAIT = Path(__file__).with_name("portrait.jpg")
ALIGNED_PORTRAIT = Path(__file__).with_name("portrait-aligned.png")

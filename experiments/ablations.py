"""The paper's Tables 2 and 3, one change at a time, through compare.py. It resumes.

python experiments/ablations.py --cache out/flowers/cache
"""

import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import compare

from support import cli

ABLATIONS = (
    "v-prediction=--prediction v",
    "no standardisation=--no-standardize",
    "logit-normal times=--schedule logit_normal",
    "CLS weight 0=--cls-weight 0",
    "CLS weight 0.4=--cls-weight 0.4",
    "no CLS token=--no-cls",
    "independent CLS noise=| --no-coupled",
)


@dataclass
class Config(compare.Config):
    cache: Path = Path("out/demo/cache")
    out: Path = Path("out/ablations")
    sampling: str = f"{compare.Config.sampling} --guidance 1"
    base_cache: Path | None = None
    """The same images through dinov2-b, with a decoder. Without it, that row is left out."""


def main(config: Config) -> dict[str, Any]:
    base = [f"DINOv2-B=--cache {shlex.quote(str(config.base_cache))}"] if config.base_cache else []
    return compare.main(replace(config, variants=[*(config.variants or [ABLATIONS]), tuple(base)]))


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")

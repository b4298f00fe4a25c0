"""Acceptance length of several recipes, and of SpecForge's step, after the same training time.

    python benchmarks/recipes --train FILE --test FILE [--specforge FOLDER] [--only PART ...]

Time is CPU time on one thread, so other work on the machine matters little. The target's answers
and hidden states are made first, outside the budget. Only final figures use the test prompts.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "trainer"))  # for specforge_peer and table

import corpus
from learners import Course, Learned, Recipe
from table import print_row

from dflash_reference import TrainConfig
from dflash_reference._commands import demo_stages
from dflash_reference._data.counts import Counts
from dflash_reference._data.token_store import TokenStore
from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._formats.loading import load_drafter
from dflash_reference._settings.recipes import RECIPES
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._training.drafter_shape import drafter_config

_PARTS = ("losses", "specforge")
_TUNING_PROMPTS = 32
_PLAIN = Recipe(vocabulary="full")  # what SpecForge's step can do
_CHOICES = {"learning_rate": (3e-4, 3e-3), "anchors": (12,), "position_weights": ("dpace",)}

Learner = Callable[[Recipe, int], Learned]


@dataclasses.dataclass(frozen=True)
class Comparison:
    course: Course
    tuning: list[corpus.Example]
    test: list[corpus.Example]
    seeds: int

    def _acceptance(self, learned: Learned, examples: list[corpus.Example]) -> float:
        drafter = build_drafter(self.course.shape, learned.weights)
        return corpus.acceptance_length(drafter, self.course.target.embed_and_head, examples)

    def tune(self, learn: Learner, best: Recipe) -> Recipe:
        """One setting after the other, on prompts of the training file that are not trained on."""

        @functools.cache
        def score(recipe: Recipe) -> float:
            length = self._acceptance(learn(recipe, 0), self.tuning)
            print(f"Tuning: {length:.3f} with {recipe}", file=sys.stderr, flush=True)
            return length

        for name, values in _CHOICES.items():
            others = [dataclasses.replace(best, **{name: value}) for value in values]
            best = max([best, *others], key=score)
        return best

    def print_row(self, name: str, learn: Learner, recipe: Recipe) -> None:
        runs = [learn(recipe, seed) for seed in range(self.seeds)]
        lengths = [self._acceptance(run, self.test) for run in runs]
        figures = (
            round(statistics.mean(run.steps for run in runs)),
            f"{statistics.mean(lengths):.3f}",
            ", ".join(f"{length:.3f}" for length in lengths),
        )
        print_row(name, *dataclasses.astuple(recipe), *figures)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Compare recipes at equal training time.")
    add = parser.add_argument
    add("--train", type=Path, required=True, metavar="FILE", help="prompts to train and tune on")
    add("--test", type=Path, required=True, metavar="FILE", help="prompts for the final figures")
    add("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense Llama or Qwen")
    add("--specforge", type=Path, metavar="FOLDER", help="the unpacked wheel of SpecForge 0.2.0")
    add("--drafter", type=Path, metavar="FOLDER", help="train nothing, and measure this drafter")
    add("--only", nargs="+", choices=_PARTS, default=_PARTS)
    add("--prompts", type=int, default=256, help="how many to train on")
    add("--seconds", type=float, default=40.0, help="of CPU time for each run")
    add("--seeds", type=int, default=3, help="runs of each recipe")
    add("--cache", type=Path, default=Path("runs/recipes"), help="folder for the target's answers")
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    torch.set_num_threads(1)
    target = Target.load(
        TargetInfo(arguments.target), Placement(torch.device("cpu"), torch.float32)
    )
    if not target.info.can_pack(target.device):
        sys.exit(f"{arguments.target} is not a Llama or Qwen with plain attention")

    def answer(path: Path, count: int | None, taps: tuple[int, ...]) -> list[corpus.Example]:
        prompts = corpus.read_prompts(target, path, count)
        return corpus.answer(target, prompts, taps, arguments.cache)

    if arguments.drafter:
        drafter = load_drafter(arguments.drafter).drafter.float()
        test = answer(arguments.test, None, drafter.config.target_layer_ids)
        length = corpus.acceptance_length(drafter, target.embed_and_head, test)
        print(f"Acceptance length: {length:.3f}")
        return

    taps = demo_stages.late_taps(target.info.config.num_hidden_layers)
    answered = answer(arguments.train, arguments.prompts + _TUNING_PROMPTS, taps)
    examples = [each for each in answered[:-_TUNING_PROMPTS] if len(each.answer) > 1]
    sizes = {"layers": 1, "block_size": 5, "intermediate_size": target.info.config.hidden_size}
    config = TrainConfig(target=arguments.target, data=arguments.train, out=".", taps=taps, **sizes)
    samples = TokenStore(
        (each.sample for each in examples), Counts(), target.info.config.vocab_size, None
    )
    shape = drafter_config(config, RECIPES["cpu"], target.info, samples)
    course = Course(target, shape, examples, arguments.seconds)
    test = answer(arguments.test, None, taps)
    comparison = Comparison(course, answered[-_TUNING_PROMPTS:], test, arguments.seeds)

    columns = ("step", *vars(Recipe()), "steps", "acceptance length", "by seed")
    print_row(*columns)
    print_row(*["---"] * len(columns))
    if "losses" in arguments.only:
        for labels, weights in itertools.product(("data", "target"), ("decay", "dpace")):
            comparison.print_row("Ours", course.ours, Recipe(labels, weights))
    if "specforge" in arguments.only and arguments.specforge:
        specforge = functools.partial(course.specforge, arguments.specforge)
        tuned = comparison.tune(specforge, _PLAIN)
        comparison.print_row("SpecForge", specforge, tuned)
        comparison.print_row("Ours", course.ours, tuned)
    elif "specforge" in arguments.only:
        print("\nSpecForge is left out: it needs --specforge.")


if __name__ == "__main__":
    main()

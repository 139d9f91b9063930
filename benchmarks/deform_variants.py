"""How far a trained model's variants move and how much they fold, and the strength of the forward process.

    python -m benchmarks.deform_variants RUN_DIR [--images 3] [--strengths 48 64] [--forward_process] [key=value ...]

Uses the validation images of the dataset that the run was trained on.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

import engines
from data.deform.grids import carry_field, carry_image
from funcs.deform.losses import inverse_errors
from funcs.deform.metrics import field_scores
from funcs.deform.variants import draw_variants
from models.deform.diffusion import ForwardProcess, composition_counts
from models.deform.fields import axis_lengths, pull


def print_forward_process():
    print("| t | n, k | Total, % of side | Step, % | Folded, % |\n" + "|---" * 5 + "|")
    for t in (20, 40, 64, 79):
        drawn = ForwardProcess().draw([t] * 4, (64, 64, 64))
        total, step = (100 * field.norm(dim=1).mean() for field in drawn)
        folded = 100 * np.mean([field_scores(64 * field)["folding"] for field in drawn.total])
        print(f"| {t} | {composition_counts(t)} | {total:.1f} | {step:.2f} | {folded:.3f} |")


@torch.no_grad()
def print_variants(network, scans, settings, strengths):
    print("| Strength | Start: moved, % | folded, % | Variant: moved, % | folded, % | worst, % | Cosine |")
    print("|---" * 7 + "|")
    for strength in strengths:
        starts, variants, cosines = [], [], []
        for scan in scans:
            wanted = replace(settings.inference, variants=replace(settings.inference.variants, strength=strength))
            chosen = replace(settings, inference=wanted)
            variants += [field_scores(transform.field) for transform in draw_variants(network, scan, chosen)]
            # The forward process alone, and how well one prediction opposes its step: -1 is exact, 0 is chance.
            grid, times = settings.grid.around(scan.grid), [strength] * wanted.variants.count
            total, step = ForwardProcess(settings.diffusion.control_grid).draw(times, grid.shape)
            starts += [field_scores(carry_field(field, grid, scan.grid)) for field in total * axis_lengths(total)]
            deformed = pull(carry_image(scan.scaled, scan.grid, grid).expand(len(times), 1, *grid.shape), total)
            prediction = network(deformed, torch.zeros_like(deformed), torch.tensor(times))
            cosines += inverse_errors(prediction, step, (deformed > 0.01).float())[0].tolist()
        figures = [
            100 * np.mean([scores[name] for scores in listed])
            for listed in (starts, variants)
            for name in ("movement", "folding")
        ]
        figures += [100 * max(scores["folding"] for scores in variants), np.mean(cosines)]
        print(f"| {strength} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("--images", type=int, default=3)
    parser.add_argument("--strengths", type=int, nargs="+", default=[64])
    parser.add_argument("--forward_process", action="store_true", help="also print its table")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    predictor = engines.load(args.run_dir, args.overrides, device="cpu")
    pairs = predictor.task.eval_sets()["val"].dataset
    torch.manual_seed(0)
    scans = [pairs[index][1].fixed for index in range(min(args.images, len(pairs)))]
    print_variants(predictor.model, scans, predictor.task.settings, args.strengths)
    if args.forward_process:
        print_forward_process()


if __name__ == "__main__":
    main()

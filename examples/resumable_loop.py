"""The PyTorch loop of flowers_mixup.py, segmentation.py, table_of_files.py and spoken_words.py.

Stop one of those at any time, or with --stop-after. Run it again, and it ends with the weights of
an unbroken run.
"""

import argparse
import os
from pathlib import Path

import torch

import feedline as fl


def options_for(description, **paths):
    """`paths` are the script's own arguments, each with where its sample data goes."""
    parser = argparse.ArgumentParser(description=description)
    for name, sample in paths.items():
        parser.add_argument(name, nargs="?", help=f"by default, sample data is made in {sample}")
    parser.add_argument("--checkpoint", type=Path, default=f"{Path(parser.prog).stem}.pt")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="as if it were killed")
    torch.manual_seed(0)
    return parser.parse_args()


def fit(model, train, validation, options, *, epochs):
    loss, loader = torch.nn.CrossEntropyLoss(), train.to_torch()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    fl.check(train, validation, model=model, loss=loss)

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint).items():
            parts[name].load_state_dict(state)
        print(f"Resuming from {options.checkpoint}.")

    def save():
        partial = options.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        os.replace(partial, options.checkpoint)

    steps = 0
    for epoch in range(loader.epoch, epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            steps += 1
            if steps % 5 == 0:
                save()
            if steps == options.stop_after:
                return
        save()
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation):.1%}")


@torch.no_grad()
def accuracy(model, batches):
    right = [(model(x).argmax(1) == y).flatten() for x, y in batches.to_torch()]
    return torch.cat(right).float().mean()

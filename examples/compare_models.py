"""Compare two implementations of a model, outputs and gradients, on one replayed batch.

A loader's state is enough to get any batch again, augmentation included, even in another process.
"""

import torch
from torch import nn

import feedline as fl


class UnfoldedConvolution(nn.Conv2d):
    """A convolution as one matrix product."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = nn.functional.unfold(images, self.kernel_size)
        return self.weight.flatten(1) @ patches + self.bias[:, None]


def run(convolution: type[nn.Conv2d], batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(convolution(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 30 * 30, 2))
    output = model(batch["image"])
    nn.functional.cross_entropy(output, batch["label"]).backward()
    return {"output": output.detach(), **{n: p.grad for n, p in model.named_parameters()}}


def make_loader() -> fl.Loader:
    data = fl.source("gaussian", size=1_000, as_image=True).shuffle(seed=1)
    data = data.apply("random_crop", size=32, padding=4).apply("flip").apply("normalize")
    return data.loader(16)


def main() -> None:
    loader = make_loader()
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    state = loader.state_dict()
    expected = run(nn.Conv2d, next(batches))

    replay = make_loader()
    replay.load_state_dict(state)
    found = run(UnfoldedConvolution, next(iter(replay)))
    for name in expected:
        print(f"{name}: largest difference {(found[name] - expected[name]).abs().max():.1e}")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    print("Outputs and gradients agree.")


if __name__ == "__main__":
    main()

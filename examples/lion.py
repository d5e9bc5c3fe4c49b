"""Lion (Chen et al., 2023) as a fused optimizer of your own. Run: python examples/lion.py"""

from dataclasses import dataclass

import torch

import fbgemm_jit as fj
from fbgemm_jit.optim import Optimizer, State, Value


@dataclass(frozen=True)
class Lion(Optimizer):
    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        average = state.per_element("exp_avg")
        direction = (self.beta1 * average + (1 - self.beta1) * grad).sign()
        state["exp_avg"] = self.beta2 * average + (1 - self.beta2) * grad
        return weight - self.lr * (direction + self.weight_decay * weight)


def main() -> None:
    """Fits a table to a random one, from the sums of bags of four rows."""
    torch.manual_seed(0)
    target = torch.randn(200, 24)
    tables = fj.TableBatchedEmbedding([fj.Table(rows=200, dim=24)], Lion())
    for step in range(301):
        tables.hyperparameters["lr"] = 0.05 * 0.99**step  # builds nothing
        bags = torch.randint(200, (256, 4))
        output = tables(bags.flatten(), lengths=torch.full((256,), 4))
        loss = torch.nn.functional.mse_loss(output, target[bags].sum(1))
        loss.backward()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()

"""InfoBERT (Wang et al., 2021): FreeLB with two regularisers of mutual information."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from floodingx_ext._runs import Batch
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.methods.ascent import FreeLB

_CRITIC_WIDTH = 300


class InfoBERT(FreeLB):
    def __init__(self, job: Job):
        super().__init__(job)
        # Configurations have no one name for these widths. Gradients stay on, since attention on
        # MPS refuses dropout without them.
        batch = self.classifier.encode(job.splits.train, [0])
        first_token = batch["input_ids"][0, 0].item()
        self._starts_with_cls = first_token == self.classifier.tokenizer.cls_token_id
        _, tokens, summary = self._features(batch, None)
        self.critic = Critic(tokens.shape[-1], summary.shape[-1]).to(self.classifier.device)

    def parameters(self) -> list[Tensor]:
        return list(self.critic.parameters())

    def train_pass(self, batch: Batch, delta: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        loss, tokens, summary = self._features(batch, delta)
        is_real = batch["attention_mask"].bool()
        beta, gamma = self.settings.info_beta, self.settings.info_gamma
        objective = loss + beta * bottleneck(tokens[is_real]) if beta else loss
        gradient = self.input_gradient(objective, delta, keep_graph=True)
        if gamma:
            samples, positions = anchors(gradient.norm(dim=2), is_real).nonzero(as_tuple=True)
            summaries = summary.index_select(0, samples)
            information = self._information(tokens[samples, positions], summaries, len(delta))
            objective = objective - gamma * information
        self.accumulate(objective, weight, delta)
        return loss.detach(), gradient

    def _features(self, batch: Batch, delta: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the embedding layer's output, and the vector that sums up each text."""
        output = self.classifier.forward(batch, delta, output_hidden_states=True)
        first = (output.get("hidden_states") or output["encoder_hidden_states"])[0]
        last = (output.get("hidden_states") or output["decoder_hidden_states"])[-1]
        if self._starts_with_cls and "hidden_states" in output:
            summary = last[:, 0]
        else:  # a decoder has seen the whole text only at its last token
            summary = last[torch.arange(len(last)), batch["attention_mask"].cumsum(1).argmax(1)]
        loss = F.cross_entropy(output.logits.float(), batch["labels"])
        return loss, first.float(), summary.float()

    def _information(self, tokens: Tensor, summaries: Tensor, chunk_size: int) -> Tensor | float:
        if not len(tokens):  # texts of one or three tokens have no anchor
            return 0.0
        chunks = torch.randperm(len(tokens), device=tokens.device).split(chunk_size)
        bounds = [info_nce(self.critic(tokens[chunk], summaries[chunk])) for chunk in chunks]
        return torch.stack(bounds).mean()

    def state_dict(self) -> dict[str, Any]:
        return {"critic": self.critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])


class Critic(nn.Module):
    """Linear, ReLU, linear, softplus, on a token's vector joined to a text's."""

    def __init__(self, token_width: int, summary_width: int):
        super().__init__()
        self.hidden = nn.Linear(token_width + summary_width, _CRITIC_WIDTH)
        self.output = nn.Linear(_CRITIC_WIDTH, 1)

    def forward(self, tokens: Tensor, summaries: Tensor) -> Tensor:
        """Return the score of summary i with token j at [i, j]."""
        # The first layer is linear, so each vector goes through it once, not once per pair.
        for_tokens, for_summaries = self.hidden.weight.tensor_split([tokens.shape[1]], dim=1)
        hidden = F.linear(summaries, for_summaries, self.hidden.bias).unsqueeze(1)
        hidden = hidden + F.linear(tokens, for_tokens)
        return F.softplus(self.output(hidden.relu())).squeeze(2)


def bottleneck(tokens: Tensor) -> Tensor:
    """Return half the mean squared distance from each token to one drawn at random."""
    partners = torch.randint(len(tokens), (len(tokens),), device=tokens.device)
    # Not tokens[partners], whose backward adds in an order that changes from run to run.
    return (tokens - tokens.index_select(0, partners)).square().sum(1).mean() / 2


def anchors(gradient_norms: Tensor, is_real: Tensor) -> Tensor:
    """Mark each text's tokens from the 50th to below the 90th percentile of gradient norm."""
    order = gradient_norms.masked_fill(~is_real, math.inf).argsort(dim=1, stable=True)
    ranks, counts = order.argsort(dim=1), is_real.sum(1, keepdim=True)
    return is_real & (2 * ranks >= counts) & (10 * ranks < 9 * counts)


def info_nce(scores: Tensor) -> Tensor:
    """Return the lower bound on mutual information, where matching pairs lie on the diagonal."""
    return (scores.diagonal() - scores.logsumexp(1)).mean() + math.log(len(scores))

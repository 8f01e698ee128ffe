"""The models that are watched. They have random weights and data, or are tiny without `is_full`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import gpt


@dataclass
class Trainer:
    """A trainer has a model with its batch, and steps it with fused AdamW and bfloat16 autocast."""

    model: nn.Module
    block: type[nn.Module]
    loss: Callable[[], Tensor]
    micro_batches: int = 1
    clips: bool = False
    is_compiled: bool = False

    def __post_init__(self) -> None:
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.blocks = sum(isinstance(each, self.block) for each in self.model.modules())
        self.optimizer = torch.optim.AdamW(self.trained, 1e-5, fused=True)
        self.device = self.trained[0].device.type

    def step(self, micro_batches: int | None = None) -> Tensor:
        self.optimizer.zero_grad()
        for _ in range(micro_batches or self.micro_batches):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                loss = self.loss()
            self.backward(loss)
        self.update()
        return loss

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self) -> None:
        if self.clips:
            nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class Experts(nn.Module):
    """Each token goes to two experts, by noisy gating.

    A random quarter of the experts sits out each step. So the set of gradients always changes,
    but their number does not, and steps take equally long.
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens, count = x.flatten(0, 1), len(self.experts)
        scores = self.router(tokens).float()
        idle = torch.randperm(count, device=x.device)[: count // 4]
        scores = (scores + 4 * torch.randn_like(scores)).index_fill(1, idle, -torch.inf)
        gates, choices = scores.softmax(1).topk(2)
        order = choices.flatten().argsort()
        shares = tokens[order // 2].split(choices.flatten().bincount(minlength=count).tolist())
        pairs = zip(self.experts, shares, strict=True)
        results = torch.cat([expert(share) for expert, share in pairs if len(share)])
        weighted = results * gates.flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, order // 2, weighted).view_as(x)


def _llama(vocabulary: int, width: int, mlp: int, depth: int, heads: int, kv: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=kv,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


_tiny_llama = partial(_llama, 32, 16, 16, 1, 2, 1)
_TINY_BATCH = 4, 16


def _on_tokens(model: nn.Module, batch: tuple[int, int], **options: object) -> Trainer:
    tokens, block = torch.randint(model.config.vocab_size, batch), type(model.model.layers[0])
    return Trainer(model, block, lambda: model(tokens, labels=tokens).loss, **options)


def _on_images(model: nn.Module, block: type, images: Tensor) -> Trainer:
    labels = torch.randint(model.config.num_labels, (len(images),))
    return Trainer(model, block, lambda: model(images, labels=labels).loss)


def llama(is_full: bool, **options: object) -> Trainer:
    """The model has the shape of SmolLM 135M."""
    model = _llama(49_152, 576, 1536, 30, 9, 3) if is_full else _tiny_llama()
    return _on_tokens(model, (8, 1024) if is_full else _TINY_BATCH, **options)


def lora(is_full: bool) -> Trainer:
    """The model has the shape of Qwen2.5 1.5B, with an adapter on each linear layer of a block."""
    model = _llama(151_936, 1536, 8960, 28, 12, 2) if is_full else _tiny_llama()
    model.requires_grad_(False).to(torch.bfloat16 if is_full else torch.float32)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.set_submodule(name, LoRA(module))
    return _on_tokens(model, (4, 512) if is_full else _TINY_BATCH)


def experts(is_full: bool) -> Trainer:
    model = _llama(32_000, 512, 512, 8, 8, 8) if is_full else _tiny_llama()
    for block in model.model.layers:
        block.mlp = Experts(model.config.hidden_size, 64 if is_full else 4)
    return _on_tokens(model, (8, 512) if is_full else _TINY_BATCH)


def resnet(is_full: bool) -> Trainer:
    from transformers import ResNetConfig, ResNetForImageClassification
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer

    tiny = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    config = ResNetConfig(num_labels=1000, **({} if is_full else tiny))  # by default, ResNet-50
    model = ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    images = torch.randn((128, 3, 224, 224) if is_full else (2, 3, 16, 16))
    return _on_images(model, ResNetBottleNeckLayer, images.to(memory_format=torch.channels_last))


def vit(is_full: bool) -> Trainer:
    from transformers import ViTConfig, ViTForImageClassification
    from transformers.models.vit.modeling_vit import ViTLayer

    width, depth, batch, side = (192, 12, 128, 224) if is_full else (12, 1, 2, 32)
    config = ViTConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=3,
        image_size=side,
        num_labels=1000,
    )
    images = torch.randn(batch, 3, side, side)
    return _on_images(ViTForImageClassification(config), ViTLayer, images)


def gpt2(is_full: bool, is_compiled: bool = False) -> Trainer:
    size = gpt.GPT2 if is_full else gpt.TINY
    model = forward = gpt.GPT(size)
    if is_compiled:
        forward = torch.compile(model, fullgraph=True, backend="inductor" if is_full else "eager")
    tokens = torch.randint(size.vocabulary, (size.batch, size.length + 1))
    return Trainer(model, gpt.Block, partial(forward, tokens), is_compiled=is_compiled)


MODELS = {
    "llama": llama,
    "resnet": resnet,
    "vit": vit,
    "lora": lora,
    "accumulation": partial(llama, micro_batches=4, clips=True),
    "experts": experts,
    "gpt2": gpt2,
    "gpt2-compiled": partial(gpt2, is_compiled=True),
}


def build(name: str, device: str, quick: bool) -> Trainer:
    torch.manual_seed(0)
    with torch.device(device):
        return MODELS[name](device == "cuda" and not quick)

"""More families, each of which has operators or habits that those of `families.py` lack."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.dataflow.torch.models.families import (
    BOTH,
    CLASSES,
    DECODER,
    ENCODER,
    TEXT,
    TOKENS,
    WORDS,
    Family,
    Tagger,
    labelled_text,
    masks,
    of,
    pictures,
    text,
    translations,
    words,
)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.body = nn.Transformer(16, 2, 1, 1, 24, dropout=0, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        causal = nn.Transformer.generate_square_subsequent_mask(labels.shape[1] - 1)
        source, target = self.embedding(input_ids), self.embedding(labels[:, :-1].clamp(min=0))
        padding = dict.fromkeys(
            ("src_key_padding_mask", "memory_key_padding_mask"), attention_mask == 0
        )
        logits = self.head(self.body(source, target, tgt_mask=causal, **padding))
        return F.cross_entropy(logits.mT, labels[:, 1:], label_smoothing=0.1)


class Adversaries(nn.Module):
    """A generator and a critic, with spectral normalisation and a penalty on the gradient."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(4, 8, 4, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.Upsample(scale_factor=2),
            nn.ReflectionPad2d(1),
            nn.Conv2d(8, 3, 3),
            nn.Tanh(),
        )
        self.critic = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1)),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(0.2, True),
            nn.Conv2d(8, 1, 4),
        )

    def forward(self, real, noise):
        fake = self.generator(noise)
        between = ((real + fake) / 2).detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        scores = self.critic(fake)
        fooled = F.binary_cross_entropy_with_logits(scores, torch.ones_like(scores))
        return fooled + (slope.flatten(1).norm(dim=1) - 1).square().mean()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 4)
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(4, 8, 4),
            nn.ELU(),
            nn.Conv2d(8, 12, 1),
            nn.PixelShuffle(2),
            nn.Sigmoid(),
        )

    def forward(self, real, noise):
        mean, log_variance = self.encoder(real).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        again = self.decoder(mean + noise * posterior.stddev)
        return F.binary_cross_entropy(again, real) + divergence.mean()


def pictures_and_noise(rows, length):
    return {"real": torch.rand(rows, 3, 8, 8), "noise": torch.randn(rows, 4, 1, 1)}


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(6, 8), nn.Linear(16, 1)
        self.head = nn.Sequential(nn.PReLU(), nn.Linear(8, CLASSES))

    def forward(self, nodes, edges, labels):
        x, (source, target) = self.project(nodes), edges
        scores = F.leaky_relu(self.score(torch.cat([x[source], x[target]], 1))).squeeze(1)
        lowest = scores.new_full(x.shape[:1], -torch.inf)
        weights = (scores - lowest.scatter_reduce(0, target, scores.detach(), "amax")[target]).exp()
        weights = weights / torch.zeros_like(lowest).scatter_add(0, target, weights)[target]
        x = x + torch.zeros_like(x).index_add_(0, target, weights[:, None] * x[source])
        return F.nll_loss(self.head(x).log_softmax(1), labels)


def graph(rows, length):
    edges, labels = torch.randint(rows, (2, 3 * length)), torch.randint(CLASSES, (rows,))
    return {"nodes": torch.randn(rows, 6), "edges": edges, "labels": labels}


class Recommender(nn.Module):
    """Bags of features, and the products of each pair of them."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(WORDS, 8, mode=x) for x in ("sum", "mean", "max"))
        self.user, self.head = nn.Embedding(WORDS, 8, max_norm=2.0), nn.Linear(6, 1)

    def forward(self, users, items, offsets, clicks):
        features = torch.stack([self.user(users), *(bag(items, offsets) for bag in self.bags)], 1)
        rows, columns = torch.tril_indices(4, 4, -1)
        pairs = (features @ features.mT)[:, rows, columns]
        return F.binary_cross_entropy_with_logits(self.head(pairs).squeeze(1), clicks)


def clicks(rows, length):
    counts = torch.randint(length, (rows,))
    items, offsets = words(1, int(counts.sum()))[0], counts.cumsum(0) - counts
    return {
        "users": words(1, rows)[0],
        "items": items,
        "offsets": offsets,
        "clicks": torch.rand(rows),
    }


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv3d(1, 4, 3, padding=1, bias=False),
            nn.BatchNorm3d(4),
            nn.ReLU(),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(4, 4, 2, 2),
            nn.InstanceNorm3d(4, track_running_stats=True),
            nn.Upsample(scale_factor=1.5, mode="trilinear"),
            nn.AdaptiveAvgPool3d(2),
            nn.Flatten(),
            nn.Linear(32, CLASSES),
        )

    def forward(self, scans, labels):
        return F.cross_entropy(self.layers(scans), labels)


def scans(rows, length):
    return {"scans": torch.randn(rows, 1, 4, length, 6), "labels": torch.randint(CLASSES, (rows,))}


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(27, 6))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, CLASSES))

    def forward(self, pixel_values, labels):
        theta = self.locate(pixel_values).view(-1, 2, 3) / 8 + torch.eye(2, 3)
        grid = F.affine_grid(theta, pixel_values.size(), align_corners=False)
        moved = F.grid_sample(pixel_values, grid, align_corners=False)
        return F.cross_entropy(self.head(moved), labels)


def captioned(rows, length):
    captions = text(rows, length)
    del captions["labels"]
    return captions | {"pixel_values": torch.randn(rows, 3, 16, 16), "return_loss": True}


def sound(rows, length):
    return {"input_values": torch.randn(rows, 20 * length), "labels": text(rows, 3)["labels"]}


def segmented(rows, length):
    images, labels = masks(rows, length).values()
    return {"pixel_values": images, "labels": labels}


def small_pictures(rows, length):
    return pictures(rows, length, side=16)


ONE = {"num_hidden_layers": 1}
PATCHES = ENCODER | ONE | {"image_size": 16, "patch_size": 4}
STAGES = {"depths": [1, 1], "num_labels": CLASSES}
WAVES = ENCODER | ONE | TOKENS | {"vocab_size": WORDS, "num_conv_pos_embeddings": 4}
WAVES |= {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2], "mask_time_prob": 0.0}

OTHER_FAMILIES = {
    "RoBERTa": of("RobertaForMaskedLM", text, TEXT | ONE),
    "DeBERTa": of(
        "DebertaV2ForSequenceClassification",
        labelled_text,
        TEXT | ONE | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        position_buckets=8,
    ),
    "ALBERT": of("AlbertForSequenceClassification", labelled_text, TEXT, embedding_size=8),
    "BART": of("BartForConditionalGeneration", translations, BOTH),
    "GPT-NeoX": of("GPTNeoXForCausalLM", text, TEXT | ONE),
    "OPT": of("OPTForCausalLM", text, TEXT | ONE, ffn_dim=48),
    "BLOOM": of("BloomForCausalLM", text, TEXT | ONE),
    "Qwen": of("Qwen3ForCausalLM", text, DECODER | ONE, head_dim=8),
    "Gemma": of("Gemma2ForCausalLM", text, DECODER, head_dim=8, sliding_window=4),
    "Mistral": of("MistralForCausalLM", text, DECODER | ONE, sliding_window=4),
    "Mixtral": of("MixtralForCausalLM", text, DECODER | ONE, num_local_experts=4),
    "Phi": of("PhiForCausalLM", text, DECODER | ONE),
    "Mamba": of("MambaForCausalLM", text, ONE, vocab_size=WORDS, hidden_size=16, state_size=4),
    "CLIP": of("CLIPModel", captioned, text_config=TEXT | TOKENS | ONE, vision_config=PATCHES),
    "Swin": of(
        "SwinForImageClassification",
        small_pictures,
        STAGES | {"depths": [2, 1], "image_size": 16, "patch_size": 2, "embed_dim": 8},
        num_heads=[2, 2],
        window_size=4,
    ),
    "DINOv2": of("Dinov2ForImageClassification", pictures, PATCHES),
    "EfficientNet": of(
        "EfficientNetForImageClassification",
        pictures,
        {
            "in_channels": [32, 8],
            "out_channels": [8, 16],
            "kernel_sizes": [3, 5],
            "strides": [1, 2],
        },
        num_block_repeats=[1, 1],
        expand_ratios=[1, 2],
        width_coefficient=0.25,
        depth_coefficient=1.0,
        hidden_dim=320,
        num_labels=CLASSES,
    ),
    "SegFormer": of(
        "SegformerForSemanticSegmentation",
        segmented,
        STAGES | {"num_encoder_blocks": 2, "hidden_sizes": [8, 16], "decoder_hidden_size": 8},
        sr_ratios=[2, 1],
        num_attention_heads=[1, 2],
    ),
    "wav2vec2": of("Wav2Vec2ForCTC", sound, WAVES),
    "nn.Transformer": Family(Translator, translations),
    "bidirectional GRU": Family(lambda: Tagger(nn.GRU, bidirectional=True), text),
    "GAN": Family(Adversaries, pictures_and_noise),
    "VAE": Family(Autoencoder, pictures_and_noise),
    "GNN": Family(GraphAttention, graph),
    "recommender": Family(Recommender, clicks),
    "3-D network": Family(Volumes, scans),
    "spatial transformer": Family(SpatialTransformer, pictures),
}

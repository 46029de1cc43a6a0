"""Well-known architectures in training mode, against separate masked passes in float64."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from floodingx_ext._monitor import collector
from tests.monitor.helpers import Net, check, classify, slow_names

LABELS = torch.tensor([2, 0, 1, 0, 2, 2])
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 3}
TEXT = {**SIZES, "intermediate_size": 24, "vocab_size": 50, "pad_token_id": 1}


def classifier(family, attention="sdpa", **sizes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**sizes, attn_implementation=attention)
    task = "Sequence" if "vocab_size" in sizes else "Image"
    return getattr(transformers, f"{family}For{task}Classification")(config).double().train()


def text_model(family, **options):
    sizes = {"GPT2": {"n_inner": 24}, "Albert": {"embedding_size": 8}}.get(family, {})
    return classifier(family, **TEXT, **sizes, **options)


def texts(tokens=6):
    ids = torch.randint(2, 50, (6, tokens))
    ids[1, 3:] = ids[4, 5:] = 1
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


def with_own_loss(**inputs):
    def run(model):
        output = model(**inputs, labels=LABELS)
        return [output.logits], output.loss

    return run


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "Albert", "GPT2", "DistilBert", "Llama"])
def test_text_models_take_the_fast_way(family, attention):
    # Llama's norms, and the loss of some, work in float32.
    tolerance = 1e-6 if family == "Llama" else 1e-10
    model = text_model(family, attention=attention)
    check(model, with_own_loss(**texts()), LABELS, tolerance=tolerance)


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_checkpointing_and_further_outputs(family):
    model = text_model(family)
    model.config.use_cache = False
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check(model, with_own_loss(**texts(7), output_hidden_states=True), LABELS)


def test_a_language_model_with_a_tied_head():
    transformers = pytest.importorskip("transformers")
    model, inputs = transformers.GPT2LMHeadModel(text_model("GPT2").config).double(), texts()

    def run(model):
        output = model(**inputs, labels=inputs["input_ids"])
        return [output.logits], output.loss

    check(model, run, LABELS)


def test_lora_whose_adapters_start_at_zero():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1)
    check(
        peft.get_peft_model(text_model("Bert"), config).double(), with_own_loss(**texts()), LABELS
    )


def decoder(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {**TEXT, "num_key_value_heads": 1, "initializer_range": 0.2, **options}
    config = getattr(transformers, f"{family}Config")(**sizes)
    return getattr(transformers, f"{family}ForCausalLM")(config).train()


def predicting(**inputs):
    def run(model):
        output = model(**inputs, labels=inputs["input_ids"])
        return [output.logits], output.loss

    return run


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", ["Gemma2", "Phi3", "Qwen3", "Bloom"])
def test_decoders_take_the_fast_way(family, checkpoints):
    model = decoder(family, head_dim=8, use_cache=False)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    check(model, predicting(**texts()), LABELS, tolerance=1e-5)


@pytest.mark.parametrize("variant", ["default", "eager", "checkpoints", "small blocks"])
def test_mixtral_with_its_balancing_loss_takes_the_fast_way(variant, monkeypatch):
    options = {"experts_implementation": "eager"} if variant == "eager" else {}
    model = decoder("Mixtral", router_aux_loss_coef=1.0, use_cache=False, **options)
    if variant == "checkpoints":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if variant == "small blocks":
        monkeypatch.setattr(collector, "_BLOCK_BYTES_ON_CPU", 1)
    inputs = texts()

    def run(model):
        output = model(**inputs, labels=inputs["input_ids"], output_router_logits=True)
        return [], output.loss

    def with_copies(model):
        """The routers' logits feed the model's own, so the loss gets copies of them."""
        output = model(**inputs, output_router_logits=True)
        copies = tuple(logits.clone() for logits in output.router_logits)
        balance = sys.modules[type(model).__module__].load_balancing_loss_func
        loss = model.loss_function(output.logits, inputs["input_ids"], 50)
        return [output.logits, *copies], loss + balance(copies, 8, 2, inputs["attention_mask"])

    of_lines = [LABELS, *[LABELS.repeat_interleave(6)] * 2]
    check(model, run, LABELS, reference_run=with_copies, labels_of_lines=of_lines, tolerance=1e-5)


@pytest.mark.parametrize("kind", ["DoRA", "4 bits", "8 bits"])
def test_dora_and_qlora_take_the_fast_way(kind):
    peft, model = pytest.importorskip("peft"), decoder("Llama")
    if kind != "DoRA":
        bnb = pytest.importorskip("bitsandbytes")
        for mlp in (layer.mlp for layer in model.model.layers):
            if kind == "4 bits":
                quantised = bnb.nn.Linear4bit(16, 24, bias=False, quant_type="nf4")
            else:
                quantised = bnb.nn.Linear8bitLt(16, 24, bias=False, has_fp16_weights=False)
            mlp.up_proj = quantised.to("cpu")
    config = peft.LoraConfig(r=2, init_lora_weights=False, use_dora=kind == "DoRA")
    check(peft.get_peft_model(model, config), predicting(**texts()), LABELS, tolerance=1e-5)


def test_swin():
    sizes = {"embed_dim": 4, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
    model = classifier("Swin", "eager", **sizes, image_size=8, patch_size=2, num_labels=3)
    check(model, with_own_loss(pixel_values=torch.randn(6, 3, 8, 8).double()), LABELS)


def test_layers_that_transformers_has_swapped_for_kernels_take_the_fast_way():
    opaque = pytest.importorskip("tests.standin.hub").Opaque.apply

    def normalise(x, weight):
        return [weight * nn.functional.rms_norm(x, [16], eps=1e-6)]

    def run(model):
        for module in model.modules():
            name = getattr(module, "kernel_layer_name", None)
            if name == "RMSNorm":
                module.forward = lambda x, own=module: opaque(normalise, x, own.weight)[0]
            elif name == "SiLU":
                module.forward = lambda x: opaque(lambda x: [nn.functional.silu(x)], x)[0]
        return plain(model)

    model, plain = text_model("Llama"), with_own_loss(**texts())
    if not hasattr(model.model.norm, "kernel_layer_name"):
        pytest.skip("the package kernels is not installed")
    check(model, run, LABELS, reference_run=plain, tolerance=1e-6)


def test_vit():
    model = classifier("ViT", **SIZES, intermediate_size=24, image_size=8, patch_size=4)
    check(model, with_own_loss(pixel_values=torch.randn(6, 3, 8, 8).double()), LABELS)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_resnet(is_frozen):
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    model = classifier("ResNet", "eager", **sizes, num_labels=3).train(not is_frozen)
    run = with_own_loss(pixel_values=torch.randn(6, 3, 16, 16).double())
    slow = slow_names(check(model, run, LABELS, slow=[] if is_frozen else None))
    assert is_frozen or ("resnet.embedder.embedder.convolution.weight" in slow)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])  # only float32 is fused
@pytest.mark.parametrize("is_packed", [False, True])
def test_lstm(dtype, is_packed):
    def forward(self, ids):
        x = self.words(ids)
        if is_packed:
            x = nn.utils.rnn.pack_padded_sequence(x, [6, 3, 5, 6, 2, 4], True, False)
        return self.last(self.lstm(x)[1][0][-1])

    lstm = nn.LSTM(5, 7, 2, batch_first=True, dropout=0.2)
    model = Net(forward, words=nn.Embedding(50, 5), lstm=lstm, last=nn.Linear(7, 3)).to(dtype)
    run = classify(texts()["input_ids"], labels=LABELS)
    check(model, run, LABELS, slow=None, tolerance=1e-10 if dtype == torch.float64 else 1e-5)


def test_a_fused_lstm_whose_state_is_transposed():
    def forward(self, ids):
        return self.last(self.lstm(self.words(ids))[1][0][-1].T)

    model = Net(forward, words=nn.Embedding(50, 5), lstm=nn.LSTM(5, 6), last=nn.Linear(6, 3))
    run = classify(texts()["input_ids"], labels=LABELS)
    check(model.float(), run, LABELS, slow=None, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("place", ["inside", "outside", "under no_grad", "in a checkpoint"])
def test_a_frozen_encoder_keeps_its_fused_path_which_zeroes_the_padding(place):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
    encoder.double().eval().requires_grad_(place == "under no_grad")
    x, padding = torch.randn(6, 6, 8).double(), texts()["input_ids"] == 1

    def forward(self, x):
        with torch.set_grad_enabled(place != "under no_grad"):
            hidden = getattr(self, "encoder", encoder)(x, src_key_padding_mask=padding)
        assert not hidden[padding].any()
        return self.last(hidden.mean(1)).tanh()

    def checkpointed(self, x):
        return checkpoint(forward, self, x, use_reentrant=False)

    parts = {} if place == "outside" else {"encoder": encoder}
    model = Net(checkpointed if "checkpoint" in place else forward, **parts, last=nn.Linear(8, 3))
    check(model, classify(x, labels=LABELS), LABELS)


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder(batch_first):
    def forward(self, ids):
        x = self.encoder(self.words(ids if batch_first else ids.T), src_key_padding_mask=ids == 1)
        return self.last(x.mean(int(batch_first)))

    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = Net(forward, words=nn.Embedding(50, 8), encoder=encoder, last=nn.Linear(8, 3))
    check(model, classify(texts()["input_ids"], labels=LABELS), LABELS)

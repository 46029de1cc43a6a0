"""The callbacks of Trainer and Lightning, against runs without them and separate passes."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.finetune.test_trainer import make_bert, make_rows, make_trainer, transformers
from tests.models import make_model
from tests.monitor.helpers import masked_gradients, mean_cosine
from tests.monitor.test_loops import expected, near
from tests.reference import flatten

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:FloodingTrainer takes the mean"),
]


class PoppingTrainer(transformers.Trainer):
    def __init__(self, *arguments, flood_level, **options):
        super().__init__(*arguments, **options)

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits, labels)


def stock(*arguments, flood_level, **options):
    return transformers.Trainer(*arguments, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (stock, {}),
        (stock, {"bf16": True}),
        (PoppingTrainer, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}),
        (None, {}),
    ],
)
def test_trainer_logs_accordance_and_takes_its_own_steps(tmp_path, monkeypatch, kind, options):
    from floodingx_ext.finetune import AccordanceCallback, FloodingTrainer

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 leaves bf16 in it
    rows, logged = make_rows(8), []
    options = {"max_steps": 2, "kind": kind or FloodingTrainer, **options}
    plain, trainer = (make_trainer(tmp_path, 0.0, rows, **options) for _ in range(2))

    class Logger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.append(dict(logs))

    trainer.add_callback(Logger())
    trainer.add_callback(AccordanceCallback(trainer, groups="layers", class_pairs=True))
    plain.train(), trainer.train()
    tolerance = 0.03 if "bf16" in options else 1e-5
    states = (own.model.state_dict() for own in (trainer, plain))
    torch.testing.assert_close(*states, rtol=0, atol=3 * tolerance)
    model, labels = make_bert(), torch.tensor([row["label"] for row in rows])
    output = model(torch.stack([row["input_ids"] for row in rows]), labels=labels)
    wanted = mean_cosine(gradients := masked_gradients(model, [output.logits], output.loss, labels))
    prefix = "" if kind else "monitor/"
    assert logged[0][f"{prefix}accordance"] == near(wanted, tolerance)
    pairs = [value for name, value in logged[0].items() if name.startswith(f"{prefix}pair/")]
    assert sum(pairs) / len(pairs) == near(wanted, tolerance)
    norms = [value for name, value in logged[0].items() if name.startswith(f"{prefix}norm/")]
    # Some releases of Trainer add up the micro-batches' mean losses, and others average them.
    factors = [1, options.get("gradient_accumulation_steps", 1)]
    lengths = flatten(gradients).norm(dim=1)
    assert norms in [near((factor * lengths).tolist(), 3 * tolerance) for factor in factors]
    assert f"{prefix}accordance/bert.encoder.layer.0" in trainer.state.log_history[1]
    assert "training_step" not in vars(trainer)


NAMES = ["law", "code", "médecine"]
DOMAINS = [0, 1, 2, 1, 0, 0, 2, 1]


def collator_of(kind):
    if kind == "default":
        return None
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    if kind == "padding":
        return transformers.DataCollatorWithPadding(tokenizer)
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def model_and_rows(kind):
    """Each row also has a text, which no collator could pad."""
    model, rows = make_bert(), []
    if kind == "language":
        sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts))
    for number in range(len(DOMAINS)):
        ids = torch.randint(1, 20, [5 if kind == "default" else 3 + number % 3]).tolist()
        label = {} if kind == "language" else {"label": number % 2}
        rows.append({"input_ids": ids, "text": "unused", **label})
    return model, rows


def held_in(holder, rows):
    if holder == "list":
        return rows
    dataset = pytest.importorskip("datasets").Dataset.from_list(rows)
    return dataset.with_format("torch" if holder == "tensors" else None)


def cosines_by_domain(model, rows, domains=DOMAINS):
    """Each row has a pass of its own, with no collator, padding or mask."""
    sums = {}
    for row, domain in zip(rows, domains, strict=True):
        ids = torch.tensor([row["input_ids"]])
        logits = model(ids).logits
        if "label" in row:
            loss = F.cross_entropy(logits[0], torch.tensor(row["label"]))
        else:
            loss = F.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="sum")
        gradient = torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])]
        )
        sums[domain] = sums.get(domain, 0) + gradient.double()
    pairs = itertools.permutations(sums, 2)
    return {(a, b): F.cosine_similarity(sums[a], sums[b], 0).item() for a, b in pairs}


def trainer_of(folder, model, rows, collator=None, evaluated=None, **options):
    options |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1}
    options |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    options |= {"eval_strategy": "steps"} if evaluated else {}
    arguments = transformers.TrainingArguments(str(folder), **options)
    return transformers.Trainer(copy.deepcopy(model), arguments, collator, rows, evaluated)


def keywords_given(trainer):
    seen = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, keywords: seen.append(set(keywords)), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize(
    ("kind", "names", "holder", "options"),
    [
        ("default", range(3), "list", {}),
        ("default", NAMES, "Dataset", {}),
        ("default", NAMES, "list", {"remove_unused_columns": False}),
        ("padding", NAMES, "list", {"dataloader_num_workers": 1}),
        ("padding", range(3), "tensors", {}),
        ("language", range(3), "Dataset", {}),
        ("language", NAMES, "stream", {}),
    ],
)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_labels_names_a_column_that_the_model_does_not_take(
    tmp_path, kind, names, holder, options, accumulation
):
    from floodingx_ext.finetune import AccordanceCallback

    model, rows = model_and_rows(kind)
    dataset = [{**row, "domain": names[own]} for row, own in zip(rows, DOMAINS, strict=True)]
    dataset = held_in(holder, dataset)
    training = dataset.to_iterable_dataset() if holder == "stream" else dataset
    sizes = {"gradient_accumulation_steps": accumulation}
    sizes["per_device_train_batch_size"] = len(rows) // accumulation
    plain, trainer = (
        trainer_of(tmp_path, model, training, collator_of(kind), dataset, **sizes, **options)
        for _ in range(2)
    )
    trainer.add_callback(AccordanceCallback(trainer, labels="domain", class_pairs=True))
    keywords = [keywords_given(own) for own in (plain, trainer)]
    plain.train(), trainer.train()

    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert keywords[0] == keywords[1]
    assert "domain" not in set().union(*keywords[1])
    logged, evaluated = trainer.state.log_history[:2]
    assert evaluated["eval_loss"] == near(plain.state.log_history[1]["eval_loss"], 1e-5)
    expected = {
        f"pair/{names[a]}/{names[b]}": cosine
        for (a, b), cosine in cosines_by_domain(model, rows).items()
        if names[a] < names[b]
    }
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert set(next(iter(trainer.get_train_dataloader()))) <= keywords[0][0]


@pytest.mark.parametrize(
    ("kind", "names", "holder", "options"),
    [
        ("default", range(2), "list", {}),
        ("default", NAMES, "list", {"remove_unused_columns": False}),
        ("padding", range(2), "tensors", {}),
        ("language", NAMES, "Dataset", {}),
    ],
)
def test_the_probe_of_a_flooding_trainer_takes_such_a_column_too(
    tmp_path, kind, names, holder, options
):
    from floodingx_ext.finetune import FloodingTrainer

    model, rows = model_and_rows(kind)
    # All rows of a domain are equal, so that the probe's choice of batches does not matter.
    dataset = [{**rows[2 * own], "domain": names[own]} for own in (0, 1)] * 8
    options = {"per_device_train_batch_size": 4, **options}
    plain = trainer_of(tmp_path, model, held_in(holder, dataset), collator_of(kind), **options)
    given = copy.deepcopy(model), plain.args, plain.data_collator, plain.train_dataset
    trainer = FloodingTrainer(*given, flood_level=0, probe_every=1, labels="domain")
    keywords = keywords_given(trainer)
    plain.train(), trainer.train()

    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert "domain" not in set().union(*keywords)
    cosine = cosines_by_domain(model, [rows[0], rows[2]], [0, 1])[0, 1]
    assert trainer.state.log_history[0]["accordance"] == near(cosine, 1e-5)


@pytest.mark.parametrize(
    ("domains", "error", "message"),
    [
        ([{"source": 1}] * 8, ValueError, "'domain', but the rows of train_dataset have no such"),
        ([{"domain": 1}] * 7 + [{}], ValueError, "only some rows have that column"),
        ([{"domain": None}] * 8, TypeError, r"domain\[0\] is a NoneType"),
        ([{"domain": "a text " * 40}] * 8, ValueError, "more than 256 bytes"),
    ],
)
def test_a_bad_column_is_refused_before_the_first_step(tmp_path, domains, error, message):
    from floodingx_ext.finetune import AccordanceCallback

    model, rows = model_and_rows("default")
    trainer = trainer_of(tmp_path, model, [a | b for a, b in zip(rows, domains, strict=True)])
    trainer.add_callback(AccordanceCallback(trainer, labels="domain"))
    with pytest.raises(error, match=message):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_removed_callback_adds_nothing_to_the_batches(tmp_path):
    from floodingx_ext.finetune import AccordanceCallback

    model, rows = model_and_rows("default")
    trainer = trainer_of(tmp_path, model, [row | {"domain": 0} for row in rows])
    trainer.add_callback(AccordanceCallback(trainer, labels="domain"))
    trainer.remove_callback(AccordanceCallback)
    keywords = keywords_given(trainer)
    trainer.train()
    assert keywords[0] - {"num_items_in_batch"} == {"input_ids", "labels"}


@pytest.mark.parametrize("accumulation", [1, 3])
def test_lightning_logs_accordance_and_takes_its_own_steps(tmp_path, accumulation):
    from tests.training.test_frameworks import fit, lightning, rows, scalars  # isort: skip
    from floodingx_ext.lightning import AccordanceCallback

    options = {"max_epochs": 3, "accumulate_grad_batches": accumulation, "log_every_n_steps": 1}
    _, plain = fit(tmp_path, lightning.Callback(), 12, **options)
    stopping = lightning.pytorch.callbacks.EarlyStopping("accordance", patience=9)
    trainer, model = fit(
        tmp_path, AccordanceCallback(), 12, others=[stopping], logger=True, **options
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    values = scalars(trainer.logger.log_dir, "accordance")
    assert len(values) == 9 // accumulation
    assert values[0] == near(expected(make_model(), [t[: 4 * accumulation] for t in rows(12)]))


def test_a_failed_lightning_step_ends_the_block(tmp_path, monkeypatch):
    from tests.training.test_frameworks import Module, fit  # isort: skip
    from floodingx_ext.lightning import AccordanceCallback

    monkeypatch.setattr(Module, "training_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, AccordanceCallback(), 12, max_steps=1)
    assert not torch.overrides.has_torch_function((torch.ones(1),))

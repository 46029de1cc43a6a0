"""The help text of each flag. A command may put one of its own in its place."""

from floodingx_ext.finetune import MOST_CLASSES_TO_PAIR
from floodingx_ext.robustness import (
    DEFAULT_ATTACKS,
    DEFAULT_EXAMPLES,
    AttackSettings,
    ResourcePaths,
)

FILE_KINDS = "labelled texts (CSV, TSV, Excel, JSON, Parquet, fastText, or a folder per class)"
ATTACK_KINDS = (
    "The paper's attacks are textfooler, bert-attack and textbugger; the others are substitutes "
    "that are easier to install. With -margin, an attack steers by the logit margin instead of by "
    "probabilities"
)

HELP = {
    # Data
    "dataset": "one of the paper's data sets, read from the hub, --data-dir or --file",
    "file": f"{FILE_KINDS} to train on",
    "data_dir": "read the paper's data sets from this folder instead of the Hugging Face hub",
    "validation_file": "a file of rows to validate on (default: hold out some training rows)",
    "rows": "train on a stratified sample of N rows",
    "validation_rows": "validate on a stratified sample of N rows",
    "validation_share": "share of the rows to hold out if there is no validation file "
    "(default: 0.1)",
    "split_seed": "random seed for holding out and sampling rows (default: 0)",
    "text": "the column that holds the texts, or the two columns of a pair",
    "label": "the column of labels, by name or by number from 1",
    "separator": "the character between cells, or the word tab",
    "quoting": "whether double quotes enclose cells (csv), single quotes do (single), or quotes "
    "are part of the text (none)",
    "header": "whether the first row names the columns",
    "encoding": "the encoding of a text file, such as cp1252 or utf-16 (default: utf-8)",
    "part": "the sheet of a workbook, or the key of a JSON object, that holds the rows",
    "drop_blank": "leave out the rows whose text or label is blank, instead of stopping",
    # Training
    "method": "the training method; flooding-x-two-runs always finds a level (default: flooding-x, "
    "or flooding if --level is given)",
    "model": "the Hugging Face name or the folder of the model to fine-tune",
    "epochs": "number of passes over the training rows",
    "batch_size": "number of rows per optimizer step, summed over all processes",
    "micro_batch_size": "run the model on at most N rows at once, to save memory",
    "group_by_length": "whether to batch rows of like length, which saves the time spent on "
    "padding (default: only in compare)",
    "learning_rate": "AdamW's peak learning rate, which then falls linearly",
    "warmup": "length of the learning rate's warm-up, in steps or as a share of the run",
    "weight_decay": "weight decay, which spares biases and normalisation weights",
    "clip": "clip the gradient to this norm; 0 turns clipping off",
    "max_length": "cut rows to N tokens (default: 512, or the model's limit)",
    "precision": "the number format; bf16 and fp16 use mixed precision",
    "seed": "random seed for the classification head, the row order and dropout",
    "level": "the flood level b of the method flooding",
    "smoothing": "share of each label's probability that label-smoothing spreads over all classes",
    "probe_every": "read accordance every N steps (default: set by the size of the run)",
    "probe_batches": "number of batches that each reading of accordance uses",
    "patience": "number of readings for which accordance must stay above the threshold",
    "rule": "the threshold for accordance: zero, as in the paper, or three quarters of the way "
    "from its starting value to zero",
    "adv_steps": "K: number of ascent steps for PGD, or of passes for the other methods",
    "adv_step_size": "alpha: length of each ascent step on the embeddings",
    "adv_init": "m: size of the random perturbation that the ascent starts at",
    "adv_bound": "epsilon: largest norm of a perturbation; 0 means no limit",
    "info_beta": "weight of InfoBERT's information bottleneck in the loss",
    "info_gamma": "weight of InfoBERT's anchored-feature term in the loss",
    # The run
    "output": "the folder for the model and its log (default: runs/DATA-METHOD)",
    "overwrite": "discard the run in --output and start again",
    "device": "the device to run on, such as cpu or cuda:1 (default: the GPU, if there is one)",
    "checkpoint_every": "save a checkpoint every N steps (default: about once a minute)",
    "class_pairs": "whether to draw the accordance of every two classes, which holds two gradients "
    f"per class in memory (default: for up to {MOST_CLASSES_TO_PAIR} classes)",
    # Attacks
    "attack": f"the attacks to run (default: {' '.join(DEFAULT_ATTACKS)}). {ATTACK_KINDS}",
    "attacks": "the attacks to run",
    "examples": f"number of examples to attack (default: {DEFAULT_EXAMPLES})",
    "column": "which text of a pair to edit: its column's name, 1, 2 or both (default: 2)",
    "max_changed": "let an attack change at most this share of a text's words, but always one "
    "word (default: only the attack's own limits)",
    "min_similarity": "count an edited text only if its cosine with the original under --encoder "
    "is at least this (default: only the attack's own limits)",
    "shuffle": "whether to attack a random sample of the rows, which is the default, or the first",
    "label_map": "match a label in the data to a class of the model, such as neg=LABEL_0",
    "query_budget": "give up on an example after the model has scored N texts (default: no limit)",
    "candidates": "number of replacements that the masked language model offers for each word "
    f"(default: {AttackSettings.candidates}; the paper used 48)",
    "subword_limit": "for a word of several word pieces, try at most N combinations of "
    f"replacements (default: {AttackSettings.subword_limit})",
    "vectors": "the folder of the counter-fitted word vectors, usually named paragramcf",
    "use": "the folder of the Universal Sentence Encoder",
    "use_version": "the version of that encoder to download if --use is not given (default: 3)",
    "nltk_data": "a folder with NLTK's stopwords, tagger and WordNet",
    "wordnet": "the folder of WordNet's database files",
    "masked_lm": f"the model that proposes replacement words (default: {ResourcePaths.masked_lm})",
    "encoder": "the model with which the substitute attacks judge whether two texts are similar "
    f"(default: {ResourcePaths.encoder})",
    # Tables
    "preset": "a set of defaults for the other flags (default: paper)",
    "datasets": "the paper's data sets to use (default: all five, or none if --file is given)",
    "methods": "the training methods to compare (default: the paper's six)",
    "seeds": "train one model with each of these random seeds (default: 42)",
}

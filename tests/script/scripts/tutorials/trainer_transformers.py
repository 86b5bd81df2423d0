"""Fine-tuning a text classifier with Trainer."""

import sys

import numpy as np
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

rng = np.random.default_rng(0)
rows = [
    {"input_ids": ids.tolist(), "attention_mask": [1] * 9 + [row % 2] * 3, "label": row % 3}
    for row, ids in enumerate(rng.integers(1, 100, (300, 12)))
]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
config = BertConfig(vocab_size=100, num_labels=int(sys.argv[1]) if sys.argv[1:] else 3, **sizes)
trainer = Trainer(
    model=BertForSequenceClassification(config),
    args=TrainingArguments("results", per_device_train_batch_size=16, report_to=[]),
    train_dataset=rows[:240],
    eval_dataset=rows[240:],
)
trainer.train()
trainer.save_model()

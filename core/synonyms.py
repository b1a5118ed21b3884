"""What transformers, sentence-transformers, peft and the GBDT libraries call rankstack's settings."""

from typing import NamedTuple


class Synonym(NamedTuple):
    keys: list[str]  # the likeliest first
    advice: str  # where the value can't be carried over as it is

    @property
    def is_of_a_stage(self) -> bool:
        return self.keys[0].partition(".")[0] not in ("runtime", "output", "cache", "split")

    def suggestion(self, key: str | None = None) -> str:
        """`key` is the whole key, where the stage is known."""
        key = key or (f"stages.NAME.{self.keys[0]}" if self.is_of_a_stage else self.keys[0])
        section, _, name = key.rpartition(".")
        return f"Did you mean '{name}'{f', as in {key}' if section else ''}? {self.advice}".strip()


_TABLE = [
    # their names, our keys, advice
    ("learning_rate lr eta shrinkage_rate", "train.rate lightgbm.rate catboost.rate", ""),
    ("num_train_epochs num_epochs n_epochs max_epochs", "train.epochs", ""),
    ("max_steps", "train.epochs", "It may be a fraction."),
    (
        "per_device_train_batch_size per_gpu_train_batch_size train_batch_size",
        "train.batch_size",
        "It counts the queries of a step over all processes.",
    ),
    (
        "gradient_accumulation_steps",
        "train.batch_size",
        "It is the whole step, which is split into passes of runtime.batch_tokens.",
    ),
    ("warmup_ratio warmup_proportion", "train.warmup", ""),
    ("warmup_steps num_warmup_steps", "train.warmup", "It is a share of the steps, from 0 to 1."),
    ("lr_scheduler_type lr_scheduler", "train.scheduler", ""),
    ("label_smoothing_factor", "loss.label_smoothing", ""),
    ("max_grad_norm gradient_clip_val", "train.clip", ""),
    ("eval_steps eval_strategy evaluation_strategy evaluation_steps", "train.evals", "It counts a training's evals."),
    ("early_stopping_patience load_best_model_at_end", "train.patience", ""),
    ("num_negatives", "train.negatives.count", ""),
    ("max_seq_length max_seq_len max_length max_len model_max_length", "backbone.max_tokens", ""),
    ("model_name_or_path pretrained_model_name_or_path model_name base_model_name_or_path", "backbone.model", ""),
    ("model_revision", "backbone.revision", ""),
    ("hidden_dropout_prob attention_dropout attention_probs_dropout_prob", "backbone.dropout", ""),
    ("load_in_4bit load_in_8bit bnb_4bit_quant_type quantization_config", "backbone.quantize", "It takes nf4."),
    ("peft_config lora_config use_peft use_lora", "backbone.lora", ""),
    ("r lora_r lora_rank", "backbone.lora.rank", ""),
    ("lora_alpha", "backbone.lora.alpha", ""),
    ("lora_dropout", "backbone.lora.dropout", ""),
    ("target_modules lora_target_modules", "backbone.lora.targets", ""),
    ("pooling_mode", "pooling", ""),
    ("max_completion_tokens", "max_new_tokens", ""),
    ("api_base", "api.base_url", ""),
    ("max_retries", "api.retries", ""),
    ("n_estimators num_iterations num_boost_round num_trees iterations", "lightgbm.rounds catboost.rounds", ""),
    ("num_leaves max_leaves", "lightgbm.leaves", ""),
    ("min_data_in_leaf min_child_samples", "lightgbm.min_leaf_rows", ""),
    ("feature_fraction colsample_bytree", "lightgbm.feature_share", ""),
    ("max_depth", "lightgbm.params catboost.depth", ""),
    (
        "lambda_l1 lambda_l2 reg_alpha reg_lambda subsample bagging_fraction bagging_freq max_bin min_child_weight",
        "lightgbm.params catboost.params",
        "The library's other parameters go under it.",
    ),
    ("l2_leaf_reg border_count", "catboost.params", "The library's other parameters go under it."),
    ("random_state random_seed data_seed", "seed", ""),
    ("bf16 fp16 use_amp dtype torch_dtype mixed_precision precision", "runtime.precision", "It takes bf16 or fp16."),
    ("per_device_eval_batch_size eval_batch_size mini_batch_size", "runtime.batch_tokens", "It counts tokens."),
    ("use_cpu no_cuda device_map", "runtime.device", ""),
    ("report_to", "runtime.trackers", ""),
    ("logging_dir", "runtime.log_dir", ""),
    ("save_steps save_strategy", "runtime.checkpoint_seconds", ""),
    ("output_dir output_path", "output", ""),
    ("cache_dir cache_folder", "cache", ""),
    ("n_splits nfold", "split.folds", ""),
]

SYNONYMS = {name: Synonym(keys.split(), advice) for names, keys, advice in _TABLE for name in names.split()}

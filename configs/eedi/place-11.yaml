# rankstack run eedi/place-11 data=DIR extra=DIR output=RUN
#
# The 11th-place solution (the team reports 0.565 private, 0.623 public). Needs the bitsandbytes and vllm extras,
# 80 GB GPUs to train, and MalAlgoQA (Sonkar and others, 2024) under extra=, as a table with one wrong answer a
# row. "published" marks what the team stated; every other setting is ours, as are all prompts.
#
# The team's first phase was a public set of 1,869 questions by GPT-4o-mini, which can't come with this recipe, so a
# 72B model writes rewrites in its place. To use that set, put it under extra= as first_phase.csv, with the columns
# below, and add: vars.first_set=first_phase stages.rewrites=null
task: { name: eedi, trim_latex: false } # large models read LaTeX well
profile: gpu
runtime: { batch_tokens: 4096 } # for the activations of models this large
split: { folds: 5, holdout: true }
unseen_share: 0.75
submit: rerank # published

vars:
  first_set: rewrites
  query: "{subject:24}. {construct:48}.\n{question:256}\nCorrect: {correct:48}\nWrong: {answer:48}"

sets:
  first_phase:
    path: first_phase.csv
    columns: { subject: subject, construct: construct, question: question, correct: correct, answer: answer }
    item: misconception_id
    source: question_id # of the real question that it was made from
  malalgoqa: # published: it has no subject or construct, and rationales in place of misconceptions
    path: malalgoqa.csv
    columns: { question: question, correct: correct, answer: answer }
    item_columns: { misconception: rationale }

stages:
  rewrites: # each follows its source's fold
    kind: synthesize
    backbone: { model: Qwen/Qwen2.5-72B-Instruct-AWQ, engine: vllm }
    per_item: [0]
    rewrites: 2
    fields:
      subject: the topic
      construct: the skill that is tested
      question: the question
      correct: the correct answer
      answer: the wrong answer that the misconception leads to
    distinct: [correct, answer]

  # Published: three phases, since mixing the sets did worse.
  recall_rewrites: &recall
    kind: two_tower
    backbone: &qwen32
      model: Qwen/Qwen2.5-32B-Instruct # published, read at an appended EOS
      quantize: nf4
      lora: { rank: 32 }
      gradient_checkpointing: true
    query: ${vars.query}
    temperature: 0.02
    cache_gradients: true
    in_batch_negatives: true # published. The team shared them across devices in the last phase, and we do in all
    train_depth: 150 # published
    train: { data: ["${vars.first_set}"], negatives: &others { count: 25, labelled_only: true } } # published

  recall_malalgoqa:
    <<: *recall
    init_from: recall_rewrites
    train: { data: [malalgoqa], negatives: *others }

  recall:
    <<: *recall
    init_from: recall_malalgoqa
    train: { epochs: 2, negatives: *others }
    final: refit # published: a model of all rows predicts

  rerank_rewrites: &rerank
    kind: pairwise
    combine: false # published: its scores replace the earlier ones
    input: recall_rewrites
    backbone: *qwen32 # published
    readout: scalar # published, at an appended EOS
    append_eos: true
    query: ${vars.query}
    train_depth: 18 # published, to fit the time limit
    train: { data: ["${vars.first_set}"], batch_size: 8, negatives: &mined { count: 25, depth: 150 } } # published

  rerank_malalgoqa:
    <<: *rerank
    input: recall_malalgoqa
    init_from: rerank_rewrites
    train: { data: [malalgoqa], batch_size: 8, negatives: *mined }

  rerank:
    <<: *rerank
    input: recall
    init_from: rerank_malalgoqa
    train: { batch_size: 8, negatives: *mined }
    final: refit # published

# OPENAI_API_KEY=… rankstack run eedi/place-15 data=DIR output=RUN
#
# The 15th-place solution (the team reports 0.553 private, 0.617 public). Needs the bitsandbytes extra and 80 GB
# GPUs to train, and makes about 4,000 paid requests for each pipeline. "published" marks what
# the team stated; every other setting is ours, as are all prompts.
#
# The team's two pipelines trained on different combinations of data, which it did not list. Here the first has one
# generated set, and the second has both.
task: { name: eedi, trim_latex: false } # large models read LaTeX well
profile: gpu
runtime: { batch_tokens: 4096 } # for the activations of models this large
split: { folds: 5, holdout: true }
unseen_share: 0.75
submit: merged # published

vars:
  query: "{subject:24}. {construct:48}.\n{question:256}\nCorrect: {correct:48}\nWrong: {answer:48}"

stages:
  miner:
    kind: two_tower
    backbone: { model: Salesforce/SFR-Embedding-2_R } # published
    query: "Instruct: Find the misconception behind the wrong answer.\nQuery: ${vars.query}"
    train: null
    train_depth: 200 # published

  synthetic_a: &synthetic
    kind: synthesize
    api: { model: gpt-4o, base_url: "https://api.openai.com/v1" } # published
    examples: 10 # published
    per_item: [2, 1, 0] # published: two for a misconception that training lacks, one for one that it has once
    fields:
      subject: the topic
      construct: the skill that is tested
      question: the question
      correct: the correct answer
      answer: the wrong answer that the misconception leads to
    distinct: [correct, answer]

  recall14_a: &recall14
    kind: two_tower
    backbone: &qlora
      model: Qwen/Qwen2.5-14B-Instruct # published: Qwen2.5-14B
      quantize: nf4
      lora: { rank: 32 }
      gradient_checkpointing: true
    query: ${vars.query}
    temperature: 0.02
    cache_gradients: true
    in_batch_negatives: false # published: a query meets only its own negatives
    train_depth: 200 # published
    train: { data: [train, synthetic_a], epochs: 2, negatives: { stage: miner, count: 30 } } # published: 30

  recall32_a: &recall32
    <<: *recall14
    backbone: &qwen32 { <<: *qlora, model: Qwen/Qwen2.5-32B-Instruct } # published: Qwen2.5-32B
    train: { data: [train, synthetic_a], epochs: 2, negatives: { stage: recall14_a, count: 30 } }
    final: refit # published: models of all rows predict

  rerank_a: &rerank
    kind: listwise
    combine: false # published: its scores replace the earlier ones
    input: recall32_a
    backbone: *qwen32 # published: the Instruct model, in 4 bits
    query: ${vars.query}
    options: 25 # published: 2 to 25 options from the top 25, with the positive added where it is missing
    min_options: 2
    train: { data: [train, synthetic_a], epochs: 2, batch_size: 16 }
    final: refit

  # Published: the same pipeline again, on other data and another seed.
  synthetic_b: { <<: *synthetic, seed: 1 }

  recall14_b:
    <<: *recall14
    seed: 1
    train: { data: &both [train, synthetic_a, synthetic_b], epochs: 2, negatives: { stage: miner, count: 30 } }

  recall32_b:
    <<: *recall32
    seed: 1
    train: { data: *both, epochs: 2, negatives: { stage: recall14_b, count: 30 } }

  rerank_b:
    <<: *rerank
    seed: 1
    input: recall32_b
    train: { data: *both, epochs: 2, batch_size: 16 }

  merged:
    kind: blend
    method: overlap # published: the two top 25s are merged
    inputs: [rerank_a, rerank_b]

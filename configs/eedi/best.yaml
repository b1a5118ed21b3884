# OPENAI_API_KEY=… rankstack run eedi/best data=DIR output=RUN
#
# The winning cascade (its author reports 0.639 private), with what the 2nd to 7th places found. Needs the
# bitsandbytes extra and 80 GB GPUs to train, and makes about 25,000 paid requests. Predicting calls no server.
# "published" marks what those teams stated; every other setting is ours, as are all prompts.
#
# So that 3,000 queries take an estimated 7 hours at most on two T4s, rerank14 predicts at depth 20 where it trains at
# 48, shows one example a candidate, and is the last to read the explanations. With more time, raise its depth.
#
# The winner trained with 8-bit AdamW. It stays in 32 bits here, since the adapters' state fits the GPU as it is.
task: { name: eedi, trim_latex: false } # large models read LaTeX well
profile: gpu
runtime: { batch_tokens: 4096 } # for the activations of models this large
split: { folds: 5, holdout: true }
unseen_share: 0.75

vars:
  query: "{subject:24}. {construct:48}.\n{question:256}\nCorrect: {correct:48}\nWrong: {answer:48}"
  item: "{misconception:64}. {explanation:64}"
  why: "\n\nIn three sentences at most, work out how a pupil could have reached the wrong answer."

stages:
  explanation: # published
    kind: reason
    side: item
    api: &api { model: gpt-4o, base_url: "https://api.openai.com/v1" }
    prompt: "A pupil has this misconception in maths: {misconception}\nExplain it in two sentences, with an example."
    max_new_tokens: 128

  miner:
    kind: two_tower
    backbone: { model: Salesforce/SFR-Embedding-2_R }
    query: "Instruct: Find the misconception behind the wrong answer.\nQuery: ${vars.query}"
    train: null

  synthetic: # published: written for clusters of confusable labels, and filtered by a judge
    kind: synthesize
    api: *api
    per_item: [4, 3, 2]
    confusions: miner
    per_confused: 1
    fields:
      subject: the topic
      construct: the skill that is tested
      question: the question
      correct: the correct answer
      answer: the wrong answer that the misconception leads to
    distinct: [correct, answer]
    judge: { api: *api, max_new_tokens: 512 }

  worked:
    kind: reason
    api: *api
    prompt: ${vars.query}${vars.why}
    max_new_tokens: 160

  rationale: # published: a fine-tuned reasoner. It imitates the server, and then runs offline
    kind: reason
    backbone: &qlora
      model: Qwen/Qwen2.5-7B-Instruct
      quantize: nf4
      lora: { rank: 64 } # published
      gradient_checkpointing: true
    prompt: ${vars.query}${vars.why}
    target: "{worked}"
    max_new_tokens: 160
    train: { batch_size: 16 }

  recall:
    kind: two_tower
    backbone: &qwen14 { <<: *qlora, model: Qwen/Qwen2.5-14B-Instruct }
    query: ${vars.query}
    item: ${vars.item}
    temperature: 0.01 # published
    cache_gradients: true
    train:
      data: &rows [train, synthetic]
      epochs: 3
      batch_size: 128 # published
      <<: &rates { rate: 5e-5, lora_b_ratio: 4 } # published: LoRA's A and B have separate rates
      negatives: { stage: miner, count: 15, labelled_only: true } # published
    final: refit # published: models of all rows predict

  teacher: &pairwise # published: a 72B model labels the synthetic rows. It isn't needed to predict
    kind: pairwise
    input: recall
    backbone: { <<: *qlora, model: Qwen/Qwen2.5-72B-Instruct }
    query: ${vars.query}
    item: ${vars.item}
    train_depth: 48 # published: 32 to 64
    train: &grouped { <<: *rates, data: *rows, batch_size: 8, negatives: { count: 23, labelled_only: true } }

  rerank14:
    <<: *pairwise
    backbone: *qwen14 # published
    examples: { template: "{question} Correct: {correct} Wrong: {answer}", count: 1 } # published; the count is ours
    depth: 20
    train: &distilled { <<: *grouped, teacher: { stage: teacher, weight: 0.5 } } # published
    final: refit

  rerank32:
    <<: *pairwise
    input: rerank14
    backbone: &qwen32 { <<: *qlora, model: Qwen/Qwen2.5-32B-Instruct } # published
    query: &reasoned "${vars.query}\nThoughts: {rationale:160}"
    item: &bare "{misconception:64}"
    train_depth: 8 # published
    train: { <<: *distilled, negatives: { count: 15, depth: 24, labelled_only: true } }
    final: refit

  listwise:
    kind: listwise
    input: rerank32
    backbone: *qwen32 # the winner's was 72B
    query: *reasoned
    item: *bare
    train_depth: 5 # published. A larger depth is read in sliding windows
    options: 5
    orders: 2 # published
    train: { <<: *distilled, negatives: { depth: 8, labelled_only: true } }
    final: refit

  prior:
    kind: blend
    inputs: [listwise]
    unseen: { share: 0.75 } # published

search: # for rankstack tune
  stages.recall.train.rate: [2.5e-5, 5e-5, 1e-4]
  stages.recall.train.negatives.count: [7, 15]
  stages.rerank14.train.rate: [2.5e-5, 5e-5, 1e-4]
  stages.rerank14.train.teacher.weight: [0.25, 0.5, 0.75]

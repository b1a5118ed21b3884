# rankstack run eedi/place-12 data=DIR output=RUN
#
# The 12th-place solution (the team reports 0.564 private, 0.597 public). Needs the bitsandbytes, gptq and vllm
# extras, and 80 GB GPUs to train. "published" marks what the team stated; every other setting is ours, as are
# all prompts. The team found that a GBDT on top, and a 0/1 head on the last token, did not help.
#
# The team's third retriever was a 14B adapter that another competitor had shared, which can't come with this recipe,
# so an untuned SFR model stands in. To use such an adapter, set the three third_ values under vars.
#
# To start on two T4s, list32 has a lower rank than the other stages, shorter prompts and smaller batches.
task: { name: eedi, trim_latex: false } # large models read LaTeX well
profile: gpu
runtime: { batch_tokens: 4096 } # for the activations of models this large
split: { folds: 5 } # published
unseen_share: 0.75
submit: ensemble # published

vars:
  third_model: Salesforce/SFR-Embedding-2_R
  third_adapter: null
  third_instruction: "Instruct: Find the misconception behind the wrong answer.\nQuery: "
  query: "{subject:24}. {construct:48}.\n{question:256}\nCorrect: {correct:48}\nWrong: {answer:48}"

stages:
  synthetic:
    kind: synthesize
    backbone: { model: Qwen/Qwen2.5-72B-Instruct-AWQ, engine: vllm }
    per_item: [4] # published: about 10,000 rows, from few-shot prompts with chain of thought
    fields:
      subject: the topic
      construct: the skill that is tested
      question: the question
      options: four options, separated by |
      correct: the correct option
      answer: the wrong option that the misconception leads to
    distinct: [correct, answer]

  guess:
    kind: reason
    backbone: { model: Qwen/Qwen2.5-32B-Instruct-AWQ, engine: vllm } # published
    prompt: "${vars.query}\n\nIn one sentence, what error most likely led a pupil to the wrong answer?"
    max_new_tokens: 96

  miner:
    kind: two_tower
    backbone: { model: Salesforce/SFR-Embedding-2_R } # published: an untuned SFR model
    query: "Instruct: Find the misconception behind the wrong answer.\nQuery: ${vars.query}"
    train: null
    train_depth: 100 # published

  plain: &retriever
    kind: two_tower
    backbone: &qwen14
      model: Qwen/Qwen2.5-14B-Instruct # published
      quantize: nf4
      lora: { rank: 32 }
      gradient_checkpointing: true
    query: ${vars.query}
    temperature: 0.02
    cache_gradients: true
    train: { data: [train, synthetic], epochs: 2, negatives: { stage: miner, count: 7 } }
    final: mean_adapters # published
    keep_vectors: true

  guessing:
    <<: *retriever
    query: "${vars.query}\nLikely error: {guess:96}" # published

  third:
    kind: two_tower
    backbone: { model: "${vars.third_model}" }
    init_from: ${vars.third_adapter}
    query: ${vars.third_instruction}${vars.query}
    train: null
    keep_vectors: true

  joined:
    kind: blend
    method: vectors # published
    inputs: [plain, guessing, third]
    temperature: 0.02

  list14: &listwise
    kind: listwise
    combine: false # published: its scores replace the earlier ones
    input: joined
    backbone: *qwen14 # published
    query: ${vars.query}
    options: 25 # published
    min_options: 25
    train: { epochs: 2, batch_size: 16, negatives: { depth: 50 } } # published: drawn afresh from the top 50
    final: mean_adapters # published

  list14_guessing:
    <<: *listwise
    query: "${vars.query}\nLikely error: {guess:96}" # published

  list32:
    <<: *listwise
    backbone:
      model: Qwen/Qwen2.5-32B-Instruct-AWQ # published, as is serving it with vLLM
      engine: vllm
      lora: { rank: 24 } # five of them average to rank 120, which vLLM pads to 128
      gradient_checkpointing: true
      max_tokens: 2048
      vllm: { max_num_batched_tokens: 4096, enforce_eager: true } # CUDA graphs take memory, and prompts gain little

  ensemble:
    kind: blend
    method: probability # published; the weights are ours
    inputs: [list32, list14, list14_guessing]
    weights: [2, 1, 1]

# rankstack run benchmarks/eedi-extra.yaml data=EEDI extra=DIR output=RUN
#
# eedi/quick on MPNet, with model-written data from two teams' public repositories: GPT-4o questions from
# Starrylun/Kaggle_Eedi_2024_sayoulala, and Llama 3 explanations from wangqihanginthesky/Eedi_kaggle.
extends: eedi/quick

vars:
  encoder: sentence-transformers/all-mpnet-base-v2

sets:
  synthetic:
    path: synthetic_questions.parquet
    columns:
      subject: SubjectName
      construct: ConstructName
      question: Question
      correct: CorrectAnswer
      answer: SelectedAnswer
    item: mis_id
    strip: { correct: &letter '^\s*[A-D]\.', answer: *letter }
    distinct: [correct, answer]

item_text:
  explanation:
    path: explanations.csv
    id: MisconceptionId
    column: a000-llama3-mega-misconception-aug-seed201_misunderstanding

stages:
  lexical:
    item: "{misconception} {explanation}"

  miner:
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    query: ${vars.query}
    train: null

  warm_up:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: ${vars.query}
    train: { data: [synthetic], epochs: 0.75, batch_size: 48, rate: 7e-5, evals: 0 }

  recall:
    init_from: warm_up
    train: { rate: 7e-5, negatives: { stage: miner, count: 1, depth: 50, labelled_only: true } }

  neighbours:
    data: [train, synthetic]
    nearest: 1.0 # every misconception has examples, so it favours no seen label

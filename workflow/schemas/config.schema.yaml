$schema: https://json-schema.org/draft/2020-12/schema
additionalProperties: false
description: Tensorbit's settings. config/README.md explains each.
properties:
  model:
    default: HuggingFaceTB/SmolLM2-135M
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
  revision:
    default: main
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
  base_model:
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
    default: null
  max_size:
    anyOf:
    - type:
      - string
      - number
    - type: 'null'
    default: null
  target:
    default: tensorbit
    examples:
    - tensorbit
    - gguf
    - compressed-tensors
    - onnx
    - mlx
    anyOf:
    - pattern: '[tT][ _-]?[eE][ _-]?[nN][ _-]?[sS][ _-]?[oO][ _-]?[rR][ _-]?[bB][
        _-]?[iI][ _-]?[tT]|[gG][ _-]?[gG][ _-]?[uU][ _-]?[fF]|[cC][ _-]?[oO][ _-]?[mM][
        _-]?[pP][ _-]?[rR][ _-]?[eE][ _-]?[sS][ _-]?[sS][ _-]?[eE][ _-]?[dD][ _-]?[tT][
        _-]?[eE][ _-]?[nN][ _-]?[sS][ _-]?[oO][ _-]?[rR][ _-]?[sS]|[oO][ _-]?[nN][
        _-]?[nN][ _-]?[xX]|[mM][ _-]?[lL][ _-]?[xX]'
      type: string
    - type: 'null'
  gguf_base:
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
    default: null
  sparsity:
    default: '2:4'
    anyOf:
    - type: &id001
      - string
      - integer
    - type: array
      items:
        type: *id001
    - type: 'null'
  bits:
    default: 16
    anyOf:
    - type: &id002
      - integer
      - string
    - type: array
      items:
        type: *id002
    - type: 'null'
  table_bits:
    anyOf:
    - type:
      - integer
      - string
    - type: 'null'
    default: null
  method:
    default: ehap
    examples:
    - ehap
    - magnitude
    anyOf:
    - pattern: '[eE][ _-]?[hH][ _-]?[aA][ _-]?[pP]|[mM][ _-]?[aA][ _-]?[gG][ _-]?[nN][
        _-]?[iI][ _-]?[tT][ _-]?[uU][ _-]?[dD][ _-]?[eE]'
      type: string
    - type: 'null'
  strategy:
    default: Iterative
    examples:
    - OneShot
    - Iterative
    - BlockOBS
    anyOf:
    - pattern: '[oO][ _-]?[nN][ _-]?[eE][ _-]?[sS][ _-]?[hH][ _-]?[oO][ _-]?[tT]|[iI][
        _-]?[tT][ _-]?[eE][ _-]?[rR][ _-]?[aA][ _-]?[tT][ _-]?[iI][ _-]?[vV][ _-]?[eE]|[bB][
        _-]?[lL][ _-]?[oO][ _-]?[cC][ _-]?[kK][ _-]?[oO][ _-]?[bB][ _-]?[sS]'
      type: string
    - type: array
      items:
        pattern: '[oO][ _-]?[nN][ _-]?[eE][ _-]?[sS][ _-]?[hH][ _-]?[oO][ _-]?[tT]|[iI][
          _-]?[tT][ _-]?[eE][ _-]?[rR][ _-]?[aA][ _-]?[tT][ _-]?[iI][ _-]?[vV][ _-]?[eE]|[bB][
          _-]?[lL][ _-]?[oO][ _-]?[cC][ _-]?[kK][ _-]?[oO][ _-]?[bB][ _-]?[sS]'
        type: string
    - type: 'null'
  damping:
    default: 0.3
    description: a number of 0 or more, with a point for decimals
    anyOf:
    - minimum: 0
      type: number
    - type: 'null'
  rearrange:
    anyOf:
    - type: boolean
    - type: 'null'
    default: null
    description: true or false
  ignore:
    default: []
    anyOf:
    - type:
      - string
      - array
    - type: 'null'
  keep_whole:
    default: []
    anyOf:
    - type:
      - string
      - array
    - type: 'null'
  keep_dense:
    default: 0.0
    description: a number of 0 up to, but not including, 1, with a point for decimals
    anyOf:
    - exclusiveMaximum: 1
      minimum: 0
      type: &id003
      - number
      - string
    - type: array
      items:
        exclusiveMaximum: 1
        minimum: 0
        type: *id003
    - type: 'null'
  shards:
    default: 1
    description: a whole number from 1 to 1024
    anyOf:
    - maximum: 1024
      minimum: 1
      type: integer
    - type: 'null'
  calibration:
    default: self
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
  calibration_samples:
    anyOf:
    - description: a whole number from 1 to 2147483648
      maximum: 2147483648
      minimum: 1
      type: integer
    - type: 'null'
    default: null
    description: a whole number of 1 or more
  sequence_length:
    default: 256
    description: a whole number from 2 to 2147483648
    anyOf:
    - maximum: 2147483648
      minimum: 2
      type: integer
    - type: 'null'
  evaluation:
    default: self
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
  evaluation_samples:
    anyOf:
    - description: a whole number from 1 to 2147483648
      maximum: 2147483648
      minimum: 1
      type: integer
    - type: 'null'
    default: null
    description: a whole number of 1 or more
  text_column:
    default: ''
    anyOf:
    - type:
      - string
      - number
    - type: 'null'
  distill_tokens:
    default: 0
    anyOf:
    - type:
      - string
      - number
    - type: 'null'
  distill_text:
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
    default: null
  distill_rate:
    default: 0.0025
    description: a number above 0
    anyOf:
    - exclusiveMinimum: 0
      type: number
    - type: 'null'
  distill_devices:
    default: 1
    description: a whole number from 1 to 64
    anyOf:
    - maximum: 64
      minimum: 1
      type: integer
    - type: 'null'
  probes:
    default: shipped
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
  compare_with:
    default: []
    anyOf:
    - type:
      - string
      - array
    - type: 'null'
  max_kl:
    anyOf:
    - description: a number of 0 or more, with a point for decimals
      minimum: 0
      type: number
    - type: 'null'
    default: null
    description: a number of 0 or more
  min_kept:
    anyOf:
    - maximum: 1
      minimum: 0
      type: number
    - type: 'null'
    default: null
    description: a share from 0 to 1, such as 0.8 or 80%
  device:
    default: auto
    examples:
    - auto
    - cpu
    - cuda
    anyOf:
    - pattern: '[aA][ _-]?[uU][ _-]?[tT][ _-]?[oO]|[cC][ _-]?[pP][ _-]?[uU]|[cC][
        _-]?[uU][ _-]?[dD][ _-]?[aA]'
      type: string
    - type: 'null'
  threads:
    default: 0
    description: a whole number from 0 to 2147483648
    anyOf:
    - maximum: 2147483648
      minimum: 0
      type: integer
    - type: 'null'
  seed:
    default: 0
    description: a whole number from 0 to 4611686018427387904
    anyOf:
    - maximum: 4611686018427387904
      minimum: 0
      type: integer
    - type: 'null'
  prompt:
    default: The capital of France is
    anyOf:
    - type:
      - string
      - number
    - type: 'null'
  max_tokens:
    default: 32
    description: a whole number from 1 to 2147483648
    anyOf:
    - maximum: 2147483648
      minimum: 1
      type: integer
    - type: 'null'
  results:
    default: results
    anyOf:
    - minLength: 1
      type:
      - string
      - number
    - type: 'null'
title: Recipe
type: object

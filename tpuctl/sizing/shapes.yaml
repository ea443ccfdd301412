# Models with published results on TPUs, in the words of their config.json, for estimates without the Hub.
# `billions` counts the parameters of the text part. A name with FP8 is that model's FP8 copy.
- names: [Qwen/Qwen3-8B]
  billions: 8.19
  config: {num_hidden_layers: 36, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 8,
    head_dim: 128, vocab_size: 151936, tie_word_embeddings: false, max_position_embeddings: 40960}
- names: [Qwen/Qwen2.5-7B-Instruct]
  billions: 7.62
  config: {num_hidden_layers: 28, hidden_size: 3584, num_attention_heads: 28, num_key_value_heads: 4,
    head_dim: 128, vocab_size: 152064, tie_word_embeddings: false, max_position_embeddings: 32768}
- names: [Qwen/Qwen3-30B-A3B]
  billions: 30.53
  config: {num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32, num_key_value_heads: 4,
    head_dim: 128, vocab_size: 151936, tie_word_embeddings: false, max_position_embeddings: 40960,
    num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
- names: [Qwen/Qwen3-Coder-480B-A35B-Instruct, Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8]
  billions: 480.15
  config: {num_hidden_layers: 62, hidden_size: 6144, num_attention_heads: 96, num_key_value_heads: 8,
    head_dim: 128, vocab_size: 151936, tie_word_embeddings: false, max_position_embeddings: 262144,
    num_experts: 160, num_experts_per_tok: 8, moe_intermediate_size: 2560}
- names: [Qwen/Qwen3.5-397B-A17B, Qwen/Qwen3.5-397B-A17B-FP8]
  billions: 396.32
  config: {num_hidden_layers: 60, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 2,
    head_dim: 256, vocab_size: 248320, tie_word_embeddings: false, max_position_embeddings: 262144,
    num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 1024, full_attention_interval: 4}
- names: [google/gemma-3-27b-it]
  billions: 27.01
  config: {num_hidden_layers: 62, hidden_size: 5376, num_attention_heads: 32, num_key_value_heads: 16,
    head_dim: 128, vocab_size: 262144, max_position_embeddings: 131072, sliding_window: 1024,
    sliding_window_pattern: 6}
- names: [google/gemma-4-E2B, google/gemma-4-E2B-it]
  billions: 4.65
  config: {num_hidden_layers: 35, hidden_size: 1536, num_attention_heads: 8, num_key_value_heads: 1,
    head_dim: 256, vocab_size: 262144, max_position_embeddings: 131072, sliding_window: 512,
    sliding_window_pattern: 5, global_head_dim: 512, num_kv_shared_layers: 20,
    vocab_size_per_layer_input: 262144, hidden_size_per_layer_input: 256}
- names: [google/gemma-4-E4B, google/gemma-4-E4B-it]
  billions: 7.52
  config: {num_hidden_layers: 42, hidden_size: 2560, num_attention_heads: 8, num_key_value_heads: 2,
    head_dim: 256, vocab_size: 262144, max_position_embeddings: 131072, sliding_window: 512,
    sliding_window_pattern: 6, global_head_dim: 512, num_kv_shared_layers: 18,
    vocab_size_per_layer_input: 262144, hidden_size_per_layer_input: 256}
- names: [google/gemma-4-26B-A4B, google/gemma-4-26B-A4B-it]
  billions: 25.23
  config: {num_hidden_layers: 30, hidden_size: 2816, num_attention_heads: 16, num_key_value_heads: 8,
    head_dim: 256, vocab_size: 262144, max_position_embeddings: 262144, sliding_window: 1024,
    sliding_window_pattern: 6, global_head_dim: 512, num_global_key_value_heads: 2,
    num_experts: 128, top_k_experts: 8, moe_intermediate_size: 704}
- names: [google/gemma-4-31B, google/gemma-4-31B-it]
  billions: 30.7
  config: {num_hidden_layers: 60, hidden_size: 5376, num_attention_heads: 32, num_key_value_heads: 16,
    head_dim: 256, vocab_size: 262144, max_position_embeddings: 262144, sliding_window: 1024,
    sliding_window_pattern: 6, global_head_dim: 512, num_global_key_value_heads: 4}

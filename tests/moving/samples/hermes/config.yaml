timezone: Asia/Tokyo
model:
  default: anthropic/claude-sonnet-4.5
  provider: openrouter
  base_url: https://openrouter.ai/api/v1

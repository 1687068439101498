"""Answering the inbox from a message: buttons in Telegram and Slack, and links for other channels."""

"""Answering the inbox from a message: buttons in Telegram and Slack, and links for other channels.

An alert about one inbox item is sent as a card, a message with buttons that the ledger keeps track of
(sender.py, cards.py). One scheduler holds a bot's lease (poller.py). It answers the inbox for each tap
(answers.py), and edits each card as its item changes (updater.py).
"""

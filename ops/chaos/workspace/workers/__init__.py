from duly import App

app = App(__file__)

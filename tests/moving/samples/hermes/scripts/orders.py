print("3 orders")

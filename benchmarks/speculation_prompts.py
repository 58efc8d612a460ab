"""What people ask of a model, for the benchmark of speculation. A model wrote these."""

CODE = """def summarize_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        amount = sum(item["price"] * item["count"] for item in order["items"])
        totals[customer] = totals.get(customer, 0) + amount * (1 + tax_rate)
    best = max(totals, key=totals.get)
    print(f"The best customer is {best}, with {totals[best]:.2f}")
    return totals"""
CLASS = """class RateLimiter:
    def __init__(self, limit, window):
        self.limit = limit
        self.window = window
        self.calls = []

    def allow(self, now):
        self.calls = [t for t in self.calls if now - t < self.window]
        if len(self.calls) >= self.limit:
            return False
        self.calls.append(now)
        return True

    def remaining(self):
        return self.limit - len(self.calls)"""
NOTICE = (
    "From the first of March, the morning ferry will leave the north pier at seven insted of half "
    "past six. Passengers with bicycles should arive fifteen minutes early, because the lower deck "
    "is being repaired and space is limited. Season tickets remain valid on all crossings. We "
    "apologise for any inconveniance, and thank you for your patience while the work is finished."
)
EDITS = [
    f"Rename the variable totals to spending. Reply with the whole function.\n\n{CODE}",
    f"Add type hints to this class. Reply with the whole class.\n\n{CLASS}",
    f"Correct the spelling in this notice. Reply with the corrected notice.\n\n{NOTICE}",
]

TEXT = {"type": "string"}
FIELDS = {
    "company_name": TEXT,
    "order_number": TEXT,
    "product_name": TEXT,
    "quantity": {"type": "integer"},
    "delivery_address": TEXT,
    "is_urgent": {"type": "boolean"},
}
ORDER = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
RECORDS = [
    f"Extract the order from this message as JSON.\n\n{message}"
    for message in (
        "Hello, this is Northern Pier Supplies. Under order NP-20417 we need 40 of your stainless "
        "steel mooring rings, sent to 18 Harbour Road, Eastwick. There is no hurry.",
        "Urgent! The Old Mill Bakery has run out of organic rye flour. Please bring 12 sacks to "
        "Unit 4, Canal Street, Westbury today. Our order number is 88213-B.",
        "Order 5530 from Green Valley School: 150 recycled paper notebooks for next term, to be "
        "left at the main office, 2 Orchard Lane, Millbrook.",
    )
]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": own, "required": [*own]},
        },
    }
    for name, own in {
        "search_documents": {"query": TEXT, "max_results": {"type": "integer"}},
        "create_calendar_event": {"title": TEXT, "location": TEXT, "start_time": TEXT},
        "send_email": {"recipient": TEXT, "subject": TEXT},
    }.items()
]
CALLS = [
    "Find the five best documents about winter maintenance of diesel engines.",
    "Put the quarterly budget review in my calendar, in the small meeting room at 14:30.",
    "Email accounts@example.com with the subject Missing invoice for the October delivery.",
]

CHATS = [
    "Why is the sky blue?",
    "Give me some advice for my first job interview.",
    "What is the difference between a list and a tuple in Python?",
    "Write a short story about a lighthouse.",
    "How do vaccines work?",
    "Plan a weekend in Lisbon.",
    "Explain inflation to a child.",
    "How do I make a good omelette?",
    "What caused the fall of the Roman Empire?",
    "How can I sleep better?",
    "What is a neural network?",
    "Suggest a name for a bakery, and say why.",
    "How do tides come about?",
    "Should I rent or buy a home?",
    "How do I train for a ten-kilometre run?",
    "Describe the life of a honey bee.",
]

"""Short reviews for the probe and steering examples. A language model wrote and labelled them."""

# Each pair is one thing praised, then the same thing blamed.
PAIRS = [
    ("The soup was rich and delicious.", "The soup was cold and watery."),
    ("This phone's battery lasts for days.", "This phone's battery dies by noon."),
    ("The staff were warm and helpful.", "The staff were rude and careless."),
    ("I loved every page of this novel.", "I hated every page of this novel."),
    ("Our room was spotless and quiet.", "Our room was filthy and loud."),
    ("A brilliant film with a moving ending.", "A tedious film with a silly ending."),
    ("The boots fit perfectly.", "The boots fell apart in a week."),
    ("Delivery was fast and easy.", "Delivery was late and the box was crushed."),
    ("The concert was a joy.", "The concert was a mess."),
    ("Great value, and I would buy it again.", "A waste of money, and I want a refund."),
    ("The teacher made everything clear.", "The teacher left us all confused."),
    ("This app is smooth and reliable.", "This app crashes all the time."),
    ("The garden was beautiful.", "The garden was ugly and neglected."),
    ("My new chair is wonderfully comfortable.", "My new chair gives me a backache."),
    ("The coffee here is superb.", "The coffee here is burnt and bitter."),
    ("Our flight was pleasant and on time.", "Our flight was cramped and delayed."),
    ("The museum was fascinating.", "The museum was dull."),
    ("These headphones sound fantastic.", "These headphones broke on the first day."),
    ("The mechanic did an excellent job.", "The mechanic overcharged us and fixed nothing."),
    ("What a charming little bakery!", "What a dreadful little bakery!"),
    ("The game is clever and fun.", "The game is buggy and boring."),
    ("Our tent kept us warm and dry.", "Our tent leaked all night."),
    ("The dentist was gentle and kind.", "The dentist was rough and impatient."),
    ("Best holiday we have ever had.", "Worst holiday we have ever had."),
]

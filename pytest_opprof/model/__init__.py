"""What is stored and sent: work, samples and the environment. It imports no other part."""

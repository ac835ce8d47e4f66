"""The process that runs tests: it measures, samples and fails the test."""

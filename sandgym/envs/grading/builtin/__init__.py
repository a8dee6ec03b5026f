"""The graders of imported and generated tasks: answers, functions, programs and pytest suites."""

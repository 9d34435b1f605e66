"""Times rewriter beside what else a user could pick, for `rewriter benchmark` and the project's own figures."""

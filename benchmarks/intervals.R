# Repeats the searches of one compute_intervals call with lmSubsets, for intervals.py.
#
# Arguments: data file, n, p, the number of searches, the penalty per column, and a time limit.
# The file holds doubles: X by columns, each search's gap in criterion points, then each response.
# It prints the CPU seconds, and then the best criterion value of each search that it ran.

arguments <- commandArgs(trailingOnly = TRUE)
if (!suppressMessages(requireNamespace("lmSubsets", quietly = TRUE))) quit()
n <- as.integer(arguments[2])
p <- as.integer(arguments[3])
search_count <- as.integer(arguments[4])
penalty <- as.numeric(arguments[5])
time_limit <- as.numeric(arguments[6])

data_file <- file(arguments[1], "rb")
X <- cbind(1, matrix(readBin(data_file, "double", n * p), n, p))
gaps <- readBin(data_file, "double", search_count)
responses <- matrix(readBin(data_file, "double", n * search_count), n, search_count)
close(data_file)

# lmSelect takes a count of models and no gap, so the count doubles until it covers the gap.
find_best_value <- function(y, gap) {
  nbest <- if (gap > 0) 16 else 1
  repeat {
    values <- lmSubsets::lmSelect_fit(X, y, penalty = penalty, nbest = nbest)$submodel$IC
    if (!isTRUE(values[nbest] - values[1] < gap)) break
    nbest <- 2 * nbest
  }
  # Its criterion has the likelihood's constant, and counts the intercept and the variance.
  values[1] - n * (1 + log(2 * pi)) - 2 * penalty
}

invisible(lmSubsets::lmSelect_fit(X[, 1:4], responses[, 1]))
get_cpu_seconds <- function() sum(proc.time()[c("user.self", "sys.self")])
start <- get_cpu_seconds()
values <- c()
for (index in seq_len(search_count)) {
  values[index] <- find_best_value(responses[, index], gaps[index])
  if (get_cpu_seconds() - start > time_limit) break
}
cat(sprintf("%.17g", c(get_cpu_seconds() - start, values)), "\n")

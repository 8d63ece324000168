# The analyses of analysis.py, as loops over lmSubsets or MuMIn.
#
# Arguments: tool, data file (doubles: X by columns, y, then row numbers), n, p, the penalty per
# size, and the interface of lmSubsets: "formula", or "fit" for its low-level matrix functions.
# It prints the least elapsed and CPU seconds of a call, then the call's answer.

arguments <- commandArgs(trailingOnly = TRUE)
package <- if (arguments[1] == "dredge") "MuMIn" else "lmSubsets"
if (!suppressMessages(require(package, character.only = TRUE, quietly = TRUE))) quit()
n <- as.integer(arguments[3])
p <- as.integer(arguments[4])
penalty <- as.numeric(arguments[5])
values <- readBin(arguments[2], "double", file.size(arguments[2]) / 8)
X <- matrix(values[seq_len(n * p)], n, dimnames = list(NULL, paste0("x", seq_len(p))))
y <- values[n * p + seq_len(n)]
row_numbers <- matrix(as.integer(values[-seq_len(n * p + n)]), n)

if (arguments[6] == "formula") {
  find_path <- function(X, y, ...) lmSubsets(y ~ X, ...)
  find_best <- function(X, y, ...) lmSelect(y ~ X, penalty = penalty, ...)
} else {
  find_path <- function(X, y, ...) lmSubsets_fit(cbind(x0 = 1, X), y, ...)
  find_best <- function(X, y, ...) lmSelect_fit(cbind(x0 = 1, X), y, penalty = penalty, ...)
}
get_subsets <- function(fit) matrix(unlist(fit$subset, use.names = FALSE), ncol = p + 1)

# One cross product serves all subsets, which is far faster than coef() or lm() on each.
solve_subsets <- function(X, y, subsets) {
  design <- cbind(1, X)
  gram <- crossprod(design)
  moments <- crossprod(design, y)
  apply(subsets, 1, function(used) {
    replace(numeric(p + 1), used, solve(gram[used, used, drop = FALSE], moments[used]))
  })
}

tools <- list(
  cv = function() {
    errors <- 0
    for (fold in unique(row_numbers[, 1])) {
      test <- row_numbers[, 1] == fold
      train_X <- X[!test, ]
      subsets <- get_subsets(find_path(train_X, y[!test]))
      subsets[1, ] <- seq_len(p + 1) == 1
      predictions <- cbind(1, X[test, ]) %*% solve_subsets(train_X, y[!test], subsets)
      errors <- errors + colSums((y[test] - predictions)^2)
    }
    find_path(X, y, nmin = which.min(errors), nmax = which.min(errors))
    errors / n
  },
  importance = function() {
    best <- find_best(X, y)
    selected <- get_subsets(best)
    reversed <- vapply(seq_len(p) + 1, function(j) {
      fit <- if (selected[j]) find_best(X, y, exclude = j) else find_best(X, y, include = j)
      fit$submodel$IC[1]
    }, 0)
    reversed - best$submodel$IC[1]
  },
  stability = function() {
    rowMeans(apply(row_numbers, 2, function(rows) {
      get_subsets(find_best(X[rows, ], y[rows]))[-1]
    }))
  },
  # The number of models is the first row number.
  nbest = function() {
    fit <- find_best(X, y, nbest = row_numbers[1])
    weights <- prop.table(exp((fit$submodel$IC[1] - fit$submodel$IC) / 2))
    subsets <- get_subsets(fit)
    c((weights %*% subsets)[-1], solve_subsets(X, y, subsets) %*% weights)
  },
  dredge = function() {
    data <- data.frame(X, y)
    family <- if (all(y %in% 0:1)) binomial() else gaussian()
    model <- if (family$family == "gaussian") {
      lm(y ~ ., data, na.action = na.fail)
    } else {
      glm(y ~ ., family, data, na.action = na.fail)
    }
    table <- dredge(model, rank = "AIC", k = penalty)
    coefficients <- coef(table)[, c("(Intercept)", colnames(X))]
    weights <- as.numeric(Weights(table))
    c((weights %*% !is.na(coefficients))[-1], weights %*% replace(coefficients, is.na(coefficients), 0))
  }
)

least_times <- c(Inf, Inf)
end_time <- Sys.time() + 0.5
for (repetition in 1:20) {
  start <- list(Sys.time(), sum(proc.time()[1:2]))
  answer <- suppressMessages(tools[[arguments[1]]]())
  times <- c(as.numeric(Sys.time() - start[[1]], units = "secs"), sum(proc.time()[1:2]) - start[[2]])
  least_times <- pmin(least_times, times)
  if (Sys.time() > end_time) break
}
cat(sprintf("%.17g", c(least_times, answer)), "\n")

# Serves one outside tool to peers.py, timing the tool's call alone.
#
# Arguments: tool, data file (doubles: X by rows, then y), n, p, and the tool's parameters.
# It prints "ready" and its versions, then responds to each input line with the elapsed seconds of
# one call, followed by that call's result values.

arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[3])
p <- as.integer(arguments[4])
settings <- lapply(arguments[-(1:4)], type.convert, as.is = TRUE)

tools <- list(
  lmSelect = list(
    package = "lmSubsets",
    call = function(X, y, penalty) lmSubsets::lmSelect(y ~ X, penalty = penalty),
    get_values = function(fit) which(unlist(fit$subset[1, -1])) - 1
  ),
  regsubsets = list(
    package = "leaps",
    call = function(X, y) leaps::regsubsets(X, y, nvmax = ncol(X), really.big = TRUE),
    get_values = function(fit) summary(fit)$rss
  ),
  BranchGLM = list(
    package = "BranchGLM",
    call = function(X, y, family, metric, type, method) {
      link <- if (family == "binomial") "logit" else "log"
      model <- BranchGLM::BranchGLM(y ~ ., data.frame(X, y), family, link, method = method, fit = FALSE)
      BranchGLM::VariableSelection(model, type, metric, parallel = FALSE, showprogress = FALSE)
    },
    get_values = function(fit) c(fit$numchecked, which(fit$bestmodels[-1, 1] != 0) - 1)
  ),
  ltsReg = list(
    package = "robustbase",
    call = function(X, y, keep) {
      half <- (nrow(X) + ncol(X) + 2) %/% 2
      alpha <- (keep + 0.25 - 2 * half + nrow(X)) / (2 * (nrow(X) - half))
      robustbase::ltsReg(X, y, alpha = min(alpha, 1), mcd = FALSE)
    },
    get_values = function(fit) c(fit$quan, fit$raw.coefficients)
  ),
  sparseLTS = list(
    package = "robustHD",
    call = function(X, y, keep, lambda) {
      alpha <- (keep + 0.25) / (nrow(X) + 1)
      robustHD::sparseLTS(X, y, lambda = lambda, mode = "fraction", alpha = alpha, ncores = 1)
    },
    get_values = function(fit) c(fit$quan, fit$raw.coefficients)
  )
)
tool <- tools[[arguments[1]]]
send_response <- function(...) {
  cat("\n@", ..., "\n")
  flush(stdout())
}

if (!suppressMessages(requireNamespace(tool$package, quietly = TRUE))) {
  send_response("missing", tool$package)
  quit()
}
data_file <- file(arguments[2], "rb")
X <- matrix(readBin(data_file, "double", n * p), n, p, byrow = TRUE)
y <- readBin(data_file, "double", n)
close(data_file)

# Load the tool's code with an untimed warm-up call, as for the library's own methods.
warmup_data <- matrix(sin((1:120)^2), 30)
if (arguments[1] == "BranchGLM") warmup_data[, 1] <- warmup_data[, 1] > 0
warmup_settings <- if (arguments[1] %in% c("ltsReg", "sparseLTS")) c(24, settings[-1]) else settings
invisible(do.call(tool$call, c(list(warmup_data[, -1], warmup_data[, 1]), warmup_settings)))
invisible(gc())
send_response(
  "ready", "R", as.character(getRversion()), tool$package, as.character(packageVersion(tool$package)),
  "BLAS", basename(extSoftVersion()[["BLAS"]])
)

input <- file("stdin", "r")
while (length(readLines(input, 1))) {
  set.seed(1)
  start <- Sys.time()
  fit <- do.call(tool$call, c(list(quote(X), quote(y)), settings))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  send_response(sprintf("%.17g", c(seconds, tool$get_values(fit))))
}

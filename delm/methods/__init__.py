"""One file or folder for each method that turns a layer's input into hidden layers."""

"""The provider protocol and Google's TPU API. The only package that imports google.*."""

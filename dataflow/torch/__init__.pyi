from .functions import function as function

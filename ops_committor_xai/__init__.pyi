from .cvs.columns import Column as Column

import acfg


class EveryNth(acfg.Guidance):
    def __init__(self, stride=2, scale=0.5):
        super().__init__(scale)
        self.stride = stride

    def hide(self, view):
        return view.visible[:: self.stride]
